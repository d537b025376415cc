// A stable counting sort. The caller knows the counts, so one pass places every slot and checks them.
#include "kernels.h"

namespace moe {

template <typename Id>
bool sort_slots(const Id* ids, int64_t slots, const Groups& groups, int32_t* row_of_slot, int32_t* slot_of_row) {
  const int64_t count = groups.count();
  // Dropped slots are one more group, after the last. If no group overflows, then none falls short.
  std::vector<int64_t> next = groups.starts, ends(next.begin() + 1, next.end());
  ends.push_back(slots);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Id id = ids[slot];
    if (id < 0) return false;
    const int64_t group = id < count ? id : count, row = next[group]++;
    if (row >= ends[group]) return false;
    row_of_slot[slot] = static_cast<int32_t>(row);
    if (id < count) slot_of_row[row] = static_cast<int32_t>(slot);
  }
  return groups.rows() <= slots;
}

template decltype(sort_slots<int32_t>) sort_slots<int32_t>;
template decltype(sort_slots<int64_t>) sort_slots<int64_t>;

}  // namespace moe
