#include "lbfgs/problems.hpp"

namespace hotloop::lbfgs {

Problems::Problems(Arena& arena, DType dtype, const Dims& shape, int history, int vectors)
    : dtype(dtype),
      count(shape[0]),
      n(shape[1]),
      history(history),
      vectors(vectors),
      pitch(round_up(n, 16 / size_of(dtype))),
      states(arena.take<detail::RingState<double>>(count)),
      rho(arena.take<char>(count * history * size_of(dtype))),
      rows(arena.take<char>(count * (2 * history + vectors) * pitch * size_of(dtype))) {}

const Argument& check_start(Call& call, const View& x0, int history) {
  if (history < 1 || history > detail::longest_history) {
    call.fail("history must be from 1 to ", detail::longest_history, ", got ", history);
  }
  return call.reads("x0", x0).dtype({DType::float32, DType::float64}).rank(2, "[batch, n]");
}

}  // namespace hotloop::lbfgs
