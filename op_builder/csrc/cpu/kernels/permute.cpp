#include "../host.h"
#include "kernels.h"

namespace moe {

void permute(const View& tokens, const int32_t* slot_of_row, int32_t choices, const View& rows) {
  for_each_row(rows.rows, rows.columns / 4, [&](int64_t row) {
    std::copy_n(tokens.row<char>(slot_of_row[row] / choices), rows.columns, rows.row<char>(row));
  });
}

}  // namespace moe
