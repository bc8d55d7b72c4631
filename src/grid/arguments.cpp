#include "grid/arguments.hpp"

#include <utility>

namespace hotloop::grid {

void check_rows(const Call& call, const char* name, const std::optional<Outages>& outages,
                int32_t rows, const char* plural) {
  for (std::size_t scenario = 0; outages && scenario < outages->size(); ++scenario) {
    for (const int64_t row : (*outages)[scenario]) {
      if (row < 0 || row >= rows) {
        call.fail<IndexError>(name, "[", scenario, "] has row ", row, ", out of range for ", rows,
                              " ", plural);
      }
    }
  }
}

int64_t Scenarios::count() const {
  const auto rows_of = [](const std::optional<View>& array) {
    return array && array->rank() == 2 ? array->shape[0] : 1;
  };
  const auto lists_in = [](const auto& lists) { return lists ? std::ssize(*lists) : 1; };
  const std::pair<const char*, int64_t> batches[] = {
      {"demand", rows_of(demand)},
      {"generation", rows_of(generation)},
      {"outages", lists_in(outages)},
      {"generator_outages", lists_in(generator_outages)}};
  auto found = batches[0];
  for (const auto& [name, count] : batches) {
    if (found.second == 1) found = {name, count};
    if (count != 1 && count != found.second)
      Call("grid").fail(name, " has ", count, " scenarios, but ", found.first, " has ",
                        found.second);
  }
  return found.second;
}

void check_scenarios(Call& call, const Tables& tables, const Scenarios& scenarios,
                     const Options& options) {
  const auto check_array = [&](const char* name, const std::optional<View>& array, DType dtype,
                               const char* axes, int64_t width) {
    if (array)
      call.reads(name, *array).dtype({dtype}).rank(2, axes).shape({array->shape[0], width});
  };
  check_array("demand", scenarios.demand, DType::complex128, "[batch, buses]", tables.bus.rows());
  check_array("generation", scenarios.generation, DType::float64, "[batch, generators]",
              tables.gen.rows());
  check_rows(call, "outages", scenarios.outages, tables.branch.rows(), "branches");
  check_rows(call, "generator_outages", scenarios.generator_outages, tables.gen.rows(),
             "generators");
  if (options.tolerance < 0 || !is_finite(options.tolerance))
    call.fail("tolerance must be finite and 0 or more, got ", options.tolerance);
  if (options.max_iter < 0) call.fail("max_iter must be 0 or more, got ", options.max_iter);
  for (int32_t row = 0; options.reactive_limits && row < tables.gen.rows(); ++row) {
    if (tables.bus_of_gen[row] == none) continue;
    if (tables.gen.limit(row, GenColumn::qmin) > tables.gen.limit(row, GenColumn::qmax))
      tables.gen.refuse(row, "has QMIN above QMAX");
  }
}

}  // namespace hotloop::grid
