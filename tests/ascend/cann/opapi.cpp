// Tensor descriptors, the two phases of a call, and the counters that tests read.

#include "opapi.h"

#include <atomic>
#include <cstring>
#include <string>

extern "C" const char* standin_error;
extern "C" int standin_record(const char* name);

namespace {

constexpr uint64_t kWorkspaceBytes = 4096;
constexpr int kInvalidParameter = 161002, kPlainFormat = 2;

struct Executor {
  std::string name;
  Kernel kernel;
};

std::atomic<int> descriptors;
std::atomic<void*> last_stream;
std::atomic<bool> refuse_next;

template <typename T>
T read(const char* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void write(char* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace

int64_t Tensor::numel() const {
  int64_t count = 1;
  for (int64_t size : sizes) count *= size;
  return count;
}

char* Tensor::address(int64_t element) const {
  int64_t place = offset;
  for (size_t dim = sizes.size(); dim-- > 0; element /= sizes[dim]) place += element % sizes[dim] * strides[dim];
  return storage + place * (type == kInt64 ? 8 : type == kFloat || type == kInt32 ? 4 : 2);
}

double Tensor::get(int64_t element) const {
  const char* from = address(element);
  if (type == kInt64) return read<int64_t>(from);
  if (type == kInt32) return read<int32_t>(from);
  if (type == kHalf) return read<_Float16>(from);
  if (type == kFloat) return read<float>(from);
  const uint32_t bits = uint32_t{read<uint16_t>(from)} << 16;
  return read<float>(reinterpret_cast<const char*>(&bits));
}

void Tensor::set(int64_t element, double value) const {
  char* to = address(element);
  if (type == kInt64) return write<int64_t>(to, value);
  if (type == kInt32) return write<int32_t>(to, value);
  if (type == kHalf) return write<_Float16>(to, value);
  if (type == kFloat) return write<float>(to, value);
  const float single = value;
  const uint32_t bits = read<uint32_t>(reinterpret_cast<const char*>(&single));
  write<uint16_t>(to, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

int plan(const char* name, bool valid, uint64_t* bytes, void** executor, Kernel kernel) {
  if (refuse_next.exchange(false) || !valid) {
    standin_error = "EZ1001: the stand-in refuses these arguments";
    return kInvalidParameter;
  }
  *bytes = kWorkspaceBytes;
  *executor = new Executor{name, std::move(kernel)};
  return 0;
}

int launch(void* workspace, uint64_t bytes, void* executor, void* stream) {
  if (workspace == nullptr || bytes != kWorkspaceBytes || executor == nullptr) return kInvalidParameter;
  std::memset(workspace, 0xFF, bytes);
  const auto* call = static_cast<Executor*>(executor);
  call->kernel();
  last_stream = stream;
  standin_record(call->name.c_str());
  delete call;
  return 0;
}

extern "C" {

Tensor* aclCreateTensor(const int64_t* sizes, uint64_t dims, int type, const int64_t* strides, int64_t offset,
                        int format, const int64_t* stored, uint64_t stored_dims, void* storage) {
  int64_t last = offset;
  for (uint64_t dim = 0; dim < dims; ++dim) last += (sizes[dim] - 1) * strides[dim];
  if (format != kPlainFormat || stored_dims != 1 || last >= *stored) return nullptr;
  ++descriptors;
  return new Tensor{{sizes, sizes + dims}, {strides, strides + dims}, type, offset, static_cast<char*>(storage)};
}

// A destroyed descriptor is emptied and kept, so that a kernel that still uses it crashes every time.
int aclDestroyTensor(Tensor* tensor) {
  if (tensor != nullptr) {
    --descriptors;
    tensor->storage = nullptr;
  }
  return 0;
}

void* aclCreateIntArray(const int64_t* values, uint64_t size) {
  return new std::vector<int64_t>(values, values + size);
}
int aclDestroyIntArray(std::vector<int64_t>* array) { return delete array, 0; }

// A list owns its tensors.
void* aclCreateTensorList(Tensor* const* tensors, uint64_t size) {
  return new std::vector<Tensor*>(tensors, tensors + size);
}
int aclDestroyTensorList(std::vector<Tensor*>* list) {
  if (list == nullptr) return 0;
  for (Tensor* tensor : *list) aclDestroyTensor(tensor);
  return delete list, 0;
}

int standin_descriptors() { return descriptors; }
void* standin_last_stream() { return last_stream; }
void standin_refuse_next() { refuse_next = true; }
}
