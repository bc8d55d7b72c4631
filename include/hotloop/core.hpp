// What every operation shares: views, errors, the context, and seven promises.
//
// 1. One call, any device. The arrays decide where a call runs, and the current CUDA device is
//    restored. Arrays on different devices are refused, pinned tables aside; nothing moves unasked.
// 2. Only what it was given. No result depends on what was in the workspace, an output or padding,
//    and nothing but the outputs and the workspace is written.
// 3. Same bits every run on one device and build, whatever the thread count.
// 4. One bad item spoils no other. A singular system or a NaN problem gets its own status, and its
//    neighbours' bits do not change.
// 5. Clear errors, nothing lost. A bad argument throws before anything is written, and so does a
//    written array that overlaps another argument. A bad index in the data touches no foreign
//    memory. On the CPU it throws IndexError before anything is written. On a GPU the valid items
//    complete, the bad item's floating outputs are NaN (others 0), its in-place target is
//    untouched, and synchronize() throws the first such error, once.
// 6. Hot calls neither allocate nor wait. Given a workspace, a call enqueues on the context's
//    stream and can be captured in a CUDA graph. The few calls that must wait say so, and throw
//    under capture.
// 7. No small ceilings. Offsets are 64-bit. Sizes 0 and 1, odd sizes, strided rows and starts that
//    are aligned only to the element all work.
#pragma once

#include "hotloop/core/buffer.hpp"
#include "hotloop/core/context.hpp"
#include "hotloop/core/dtype.hpp"
#include "hotloop/core/error.hpp"
#include "hotloop/core/number.hpp"
#include "hotloop/core/runtime.hpp"
#include "hotloop/core/view.hpp"
