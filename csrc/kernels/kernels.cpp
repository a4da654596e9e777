// Compiled once for each instruction set: TSLLM_ISA_HEADER is its header and TSLLM_KERNELS names the table.
#include "../kernels.h"

#include TSLLM_ISA_HEADER

#include "exp.h"

#include "attention.h"
#include "linear.h"
#include "quantize.h"
#include "recurrence.h"
#include "rows.h"
#include "scans.h"

namespace tsllm {

extern const Kernels TSLLM_KERNELS = {
    kName,     kUnsignedWeights, kFloatTileRows, kInt8TileRows, linear,     attend,       merge,
    write_row, write_gated,      normalize,      rotate,        apply_gate, soft_cap,     filter,
    delta,     write_kv,         quantize,       widen,         largest,    exponentiate, sum_above,
};

} // namespace tsllm
