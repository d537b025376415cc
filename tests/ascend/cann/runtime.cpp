// libascendcl.so, with host memory for a device. The rest of its functions are generated, and do nothing.

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

namespace {

constexpr int kUnsupported = 207000, kComplete = 1;

std::mutex mutex;
std::string records;
int32_t current_device;

int allocate(void** address, size_t bytes) {
  const size_t rounded = (bytes / 512 + 1) * 512;
  *address = std::aligned_alloc(512, rounded);
  std::memset(*address, 0xFF, rounded);  // NaN in every float type
  return 0;
}

int handle(void** address) {
  *address = new char;
  return 0;
}

}  // namespace

extern "C" {

const char* standin_error = "";

// The launches and waits since `standin_take_records` was last called, a word for each.
int standin_record(const char* name) {
  const std::lock_guard<std::mutex> lock(mutex);
  records.append(name).append(" ");
  return 0;
}

const char* standin_take_records() {
  const std::lock_guard<std::mutex> lock(mutex);
  static thread_local std::string taken;
  taken.clear();
  taken.swap(records);
  return taken.c_str();
}

int aclrtSynchronizeDevice() { return standin_record("wait"); }
int aclrtSynchronizeEvent() { return standin_record("wait"); }
int aclrtSynchronizeStream() { return standin_record("wait"); }
int aclrtSynchronizeStreamWithTimeout() { return standin_record("wait"); }
int aclopCompileAndExecute(const char* name) { return standin_record(("legacy:" + std::string(name)).c_str()); }
int aclopCompileAndExecuteV2(const char* name) { return aclopCompileAndExecute(name); }

// The real argument is a structure that begins with this string.
int aclsysGetCANNVersion(int, char* version) {
  const char* release = std::getenv("STANDIN_CANN");
  return release ? (std::strcpy(version, release), 0) : kUnsupported;
}

const char* aclGetRecentErrMsg() { return standin_error; }
const char* aclrtGetSocName() { return std::getenv("STANDIN_SOC"); }
int aclrtGetDeviceCount(uint32_t* count) { return *count = std::atoi(std::getenv("STANDIN_DEVICES")), 0; }
int aclrtSetDevice(int32_t device) { return current_device = device, 0; }
int aclrtGetDevice(int32_t* device) { return *device = current_device, 0; }
int aclrtGetSysParamOpt(int, int64_t* value) { return *value = 0; }
int aclrtGetMemInfo(int, size_t* free, size_t* total) { return *free = *total = size_t{1} << 32, 0; }

int aclrtMalloc(void** address, size_t bytes, int) { return allocate(address, bytes); }
int aclrtMallocAlign32(void** address, size_t bytes, int) { return allocate(address, bytes); }
int aclrtMallocHost(void** address, size_t bytes) { return allocate(address, bytes); }
int aclrtFree(void* address) { return std::free(address), 0; }
int aclrtFreeHost(void* address) { return std::free(address), 0; }
int aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, int) { return std::memmove(to, from, bytes), 0; }
int aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, int, void*) {
  return std::memmove(to, from, bytes), 0;
}

int aclrtGetCurrentContext(void** context) { return *context = &standin_error, 0; }
int aclrtCreateStream(void** stream) { return handle(stream); }
int aclrtCreateStreamWithConfig(void** stream, uint32_t, uint32_t) { return handle(stream); }
int aclrtCreateEventWithFlag(void** event, uint32_t) { return handle(event); }
int aclrtCreateEventExWithFlag(void** event, uint32_t) { return handle(event); }
int aclrtQueryEventStatus(void*, int* status) { return *status = kComplete, 0; }
}
