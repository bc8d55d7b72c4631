#include "hotloop/rows/experts.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

constexpr int64_t experts = 7;

// The harness leaves gaps between rows, so an array of [T, k] is placed as one row.
template <class Void>
BasicView<Void> as_slots(BasicView<Void> row, const Dims& shape) {
  if (row.rank() == 2) row.shape = shape, row.strides = dense_strides(shape);
  return row;
}

Array as_row(Array array) {
  array.shape = {1, array.size()};
  return array;
}

Scenario dispatching(const Array& tokens, const Array& chosen) {
  return [=](Trial& trial) {
    const View from = trial.input(tokens), to = trial.input(chosen, Strides::any);
    const rows::Dispatched sent{
        trial.output(tokens.dtype, {chosen.size(), tokens.shape[1]}),
        trial.output(DType::int32, {experts + 1}, Strides::any),
        as_slots(trial.output(DType::int64, {1, chosen.size()}), chosen.shape)};
    trial.run(rows::dispatch_workspace(from, to, sent),
              [&](const Context& context) { rows::dispatch(from, to, sent, context); });
  };
}

void expect_dispatched(const Outputs& out, const Array& tokens, const Array& chosen) {
  int64_t row = 0;
  for (int64_t expert = 0; expert <= experts; ++expert) {
    ASSERT_EQ(out[1][expert], row);
    for (int64_t slot = 0; slot < chosen.size() && expert < experts; ++slot) {
      if (chosen[slot] != expert) continue;
      ASSERT_EQ(out[2][slot], row);
      ASSERT_EQ(out[0].item(row++), tokens.item(slot / chosen.shape[1]));
    }
  }
  for (int64_t slot = 0; slot < chosen.size(); ++slot) {
    if (chosen[slot] >= 0 && chosen[slot] < experts) continue;
    const bool is_dropped = chosen[slot] < 0;
    ASSERT_EQ(out[2][slot], is_dropped ? -1 - row : chosen.size() + row);
    for (const std::byte byte : out[0].item(row++))
      ASSERT_EQ(static_cast<int>(byte), is_dropped ? 0 : 0xFF);
  }
}

HOTLOOP_TEST_ON_EACH_DEVICE(Experts);

TEST_P(Experts, DispatchOrdersRowsByExpertAndThenByToken) {
  for (const Dims& slots : {Dims{0, 2}, Dims{5, 0}, Dims{1, 1}, Dims{90, 3}, Dims{2100, 2}}) {
    for (const auto& [dtype, dim] :
         {std::pair{DType::bfloat16, 24}, {DType::float32, 3}, {DType::float16, 1}}) {
      SCOPED_TRACE(text(slots, " of ", dtype));
      const Array tokens = normal(dtype, {slots[0], dim}, 1),
                  chosen = integers(DType::int32, slots, 2, -1, experts);
      hold_to_promises(device(), dispatching(tokens, chosen),
                       [&](const Outputs& out) { expect_dispatched(out, tokens, chosen); });
    }
  }
}

TEST_P(Experts, CombineAndItsGradientsSkipDroppedSlots) {
  const Array chosen = integers(DType::int64, {50, 3}, 2, -1, experts);
  const Array places = run_once({device()}, dispatching(Array(DType::float32, {50, 1}), chosen))[2];
  for (const auto& [dtype, dim] :
       {std::pair{DType::bfloat16, 520}, {DType::float32, 12}, {DType::float64, 3}}) {
    const Array outputs = integers(dtype, {150, dim}, 3, -2, 3),
                upstream = integers(dtype, {50, dim}, 4, -2, 3);
    Array gates = integers(DType::float32, {1, 150}, 5, -3, 4);
    Array combined(dtype, upstream.shape), spread(dtype, outputs.shape),
        dots(DType::float32, gates.shape);
    for (int64_t slot = 0; slot < 150; ++slot) {
      if (places[slot] < 0) gates.set(slot, not_a_number<double>);
      for (int64_t j = 0; j < dim && places[slot] >= 0; ++j) {
        const int64_t own = static_cast<int64_t>(places[slot]) * dim + j,
                      token = slot / 3 * dim + j;
        combined.set(token, combined[token] + gates[slot] * outputs[own]);
        spread.set(own, gates[slot] * upstream[token]);
        dots.set(slot, dots[slot] + upstream[token] * outputs[own]);
      }
    }
    const auto expect = [&](const char* operation, const Scenario& scenario,
                            const Array& expected) {
      hold_to_promises(device(), scenario, [&](const Outputs& out) {
        for (int64_t i = 0; i < expected.size(); ++i)
          ASSERT_EQ(out[0][i], expected[i]) << operation << i;
      });
      hold_to_refusals(device(), operation, scenario);
    };
    const auto slots_in = [&](Trial& trial, const Array& array) {
      return as_slots(trial.input(as_row(array)), chosen.shape);
    };
    expect(
        "rows.combine",
        [&](Trial& trial) {
          const View from = trial.input(outputs), at = slots_in(trial, places),
                     by = slots_in(trial, gates);
          const MutableView out = trial.output(combined.dtype, combined.shape);
          trial.run(rows::combine_workspace(from, at, by, out),
                    [&](const Context& context) { rows::combine(from, at, by, out, context); });
        },
        combined);
    expect(
        "rows.spread",
        [&](Trial& trial) {
          const View from = trial.input(upstream), at = slots_in(trial, places),
                     by = slots_in(trial, gates);
          const MutableView out = trial.output(spread.dtype, spread.shape);
          trial.run([&](const Context& context) { rows::spread(from, at, by, out, context); });
        },
        spread);
    expect(
        "rows.gates_gradient",
        [&](Trial& trial) {
          const View from = trial.input(outputs), at = slots_in(trial, places),
                     above = trial.input(upstream);
          const MutableView out = as_slots(trial.output(dots.dtype, dots.shape), chosen.shape);
          trial.run(
              rows::gates_gradient_workspace(from, at, above, out),
              [&](const Context& context) { rows::gates_gradient(from, at, above, out, context); });
        },
        dots);
  }
}

TEST_P(Experts, DispatchRefusesBadArgumentsAndReportsABadExpert) {
  const Array tokens = normal(DType::float32, {9, 4}, 1);
  Array chosen = integers(DType::int64, {9, 2}, 2, -1, experts);
  hold_to_refusals(device(), "rows.dispatch", dispatching(tokens, chosen));
  chosen.set(5, experts);
  hold_to_fault(device(), "rows.dispatch: experts[5] is 7, out of range for 7 experts",
                dispatching(tokens, chosen),
                [&](const Outputs& out) { expect_dispatched(out, tokens, chosen); });
}

}  // namespace
}  // namespace hotloop::test
