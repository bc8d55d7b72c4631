// The checks of arguments that the family's calls share.
#pragma once

#include "grid/model/tables.hpp"

namespace hotloop::grid {

/// Throws IndexError for a row that its table does not have.
void check_rows(const Call& call, const char* name, const std::optional<Outages>& outages,
                int32_t rows, const char* plural);

/// Checks the scenarios and the options, as arguments of the call.
void check_scenarios(Call& call, const Tables& tables, const Scenarios& scenarios,
                     const Options& options);

}  // namespace hotloop::grid
