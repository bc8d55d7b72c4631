// The Python tests hold the answers against PYPOWER's and MATPOWER's. These hold the calls to the
// promises, on grids whose answers follow from a formula.
#include <complex>

#include "harness/promises.hpp"
#include "hotloop/grid.hpp"

namespace hotloop::test {
namespace {

using Complex = std::complex<double>;

constexpr double reactance = 0.5;

// Bus 0 holds 1 pu, and feeds each other bus by two lossless lines: rows 2i - 2 and 2i - 1.
struct Star {
  explicit Star(int64_t buses) : buses(buses) {
    for (int64_t i = 0; i < buses; ++i) {
      const auto number = static_cast<double>(i);
      bus.insert(bus.end(), {number, i == 0 ? 3. : 1., 60, 0, 0, 0, 1, 1, 0, 110, 1, 1.1, 0.96});
      for (int line = 0; i > 0 && line < 2; ++line)
        branch.insert(branch.end(), {0, number, 0, reactance, 0, 50, 0, 0, 0, 0, 1});
    }
  }

  grid::Case tables() const {
    return {100,
            {bus.data(), {buses, 13}},
            {gen.data(), {1, 10}},
            {branch.data(), {2 * buses - 2, 11}}};
  }

  /// A load of p per unit, behind a reactance x, has sin(2 angle) = -2 p x and |V| = cos(angle).
  static Complex voltage(double megawatts, int lines) {
    if (lines == 0) return 0;
    const double angle = -std::asin(2 * megawatts / 100 * reactance / lines) / 2;
    return std::polar(std::cos(angle), angle);
  }

  int64_t buses;
  std::vector<double> bus;
  std::vector<double> gen{0, 0, 0, 9e9, -9e9, 1, 100, 1, 9e9, 0};
  std::vector<double> branch;
};

// In its three scenarios, bus 1 has two lines, one, and none.
struct Flows {
  Star star;
  std::vector<double> megawatts{20, 50, 70};
  grid::Outages outages{{}, {0}, {1, 0}};
  grid::Options options = {};

  void operator()(Trial& trial) const {
    std::vector<Complex> demand;
    for (const double each : megawatts) demand.insert(demand.end(), star.buses, each);
    const grid::Scenarios scenarios{
        .demand = trial.input(Array({3, star.buses}, demand), Strides::any), .outages = outages};
    const grid::Flow flow{trial.output(DType::complex128, {3, star.buses}),
                          trial.output(DType::int32, {3}, Strides::any),
                          trial.output(DType::int32, {3}, Strides::any),
                          trial.output(DType::float64, {3}, Strides::any)};
    trial.run_waiting(0, [&](const Context& context) {
      grid::power_flow(star.tables(), scenarios, flow, options, context.stream);
    });
  }
};

HOTLOOP_TEST_ON_EACH_DEVICE(Grid);

TEST_P(Grid, SolvesLoadsBehindReactances) {
  for (const int64_t buses : {2, 300}) {
    const Flows flows{.star = Star(buses), .options = {.reactive_limits = buses > 2}};
    const auto check = [&](const Outputs& out) {
      for (int i = 0; i < 3; ++i) {
        for (int64_t bus = 1; bus < buses; ++bus) {
          const Complex exact = Star::voltage(flows.megawatts[i], bus == 1 ? 2 - i : 2);
          ASSERT_LT(std::abs(out[0].as<Complex>()[i * buses + bus] - exact), 1e-8);
        }
        EXPECT_EQ(out[1][i], 0);
        EXPECT_EQ(out[3][i], i == 2 ? 70 : 0);
      }
    };
    buses == 2 ? hold_to_promises(device(), flows, check) : check(run_once({device()}, flows));
  }
}

TEST_P(Grid, DivergesAloneWhereNoVoltageCarriesTheLoad) {
  const Outputs out = hold_to_isolation(device(), Flows{Star(5)}, Flows{Star(5), {20, 101, 70}}, 1);
  EXPECT_EQ(out[1].as<grid::Status>()[1], grid::Status::diverged);
  EXPECT_TRUE(std::isnan(out[0].as<Complex>()[5].real()));
}

TEST_P(Grid, RefusesBadArguments) {
  Flows flows{Star(5)};
  hold_to_refusals(device(), "grid", flows);
  flows.outages[1] = {8};
  EXPECT_THAT([&] { run_once({device()}, flows); },
              throws<IndexError>("outages[1] has row 8, out of range for 8 branches"));
  const grid::StudyOptions options{.rating = static_cast<grid::Rating>(3), .device = device()};
  EXPECT_THAT([&] { grid::contingencies(flows.star.tables(), {}, options); },
              throws<ValueError>("rating must be a, b or c, got 3"));
}

TEST_P(Grid, GivesThePowerAtBothEndsOfEachBranch) {
  const Star star(2);
  const std::vector<Complex> voltages{1, Star::voltage(60, 2), 1, Star::voltage(60, 1)};
  const Scenario scenario = [&](Trial& trial) {
    const View voltage = trial.input(Array({2, 2}, voltages));
    const MutableView out = trial.output(DType::complex128, {2, 2, 2}, Strides::any);
    trial.run_waiting(0, [&](const Context& context) {
      grid::branch_power(star.tables(), grid::Outages{{}, {0}}, voltage, out, context.stream);
    });
  };
  hold_to_promises(device(), scenario, [](const Outputs& out) {
    for (int i = 0; const double megawatts : {30, -30, 30, -30, 0, 0, 60, -60})
      EXPECT_NEAR(out[0].as<Complex>()[i++].real(), megawatts, 1e-12);
  });
}

TEST_P(Grid, ListsWhatEachOutageViolatesWithTheWorstFirst) {
  using Kind = grid::Violation::Kind;
  const Star star(200);
  const grid::Study study = grid::contingencies(
      star.tables(), {.outages = grid::Outages{{397}, {0, 1}, {4}}}, {.device = device()});
  EXPECT_THAT(study.dead_buses, testing::ElementsAre(0, 1, 0));
  std::vector<std::tuple<int64_t, Kind, int32_t>> found;
  found.reserve(study.violations.size());
  for (const grid::Violation& each : study.violations)
    found.emplace_back(each.contingency, each.kind, each.element);
  const decltype(found) expected{{0, Kind::overload, 396},
                                 {2, Kind::overload, 5},
                                 {0, Kind::undervoltage, 199},
                                 {2, Kind::undervoltage, 3}};
  ASSERT_THAT(found, testing::UnorderedElementsAreArray(expected));
  EXPECT_NEAR(study.violations[1].value, 60 / std::abs(Star::voltage(60, 1)), 1e-6);
  EXPECT_NEAR(study.violations[2].before, std::abs(Star::voltage(60, 2)), 1e-8);
  EXPECT_NEAR(study.lowest_voltage[3], std::abs(Star::voltage(60, 1)), 1e-8);
}

}  // namespace
}  // namespace hotloop::test
