// The whole library. Each family's header states its contract; core.hpp states what they share.
#pragma once

#include "hotloop/core.hpp"
#include "hotloop/grid.hpp"
#include "hotloop/lbfgs.hpp"
#include "hotloop/lbfgs/functor.hpp"
#include "hotloop/lbfgs/shifted.hpp"
#include "hotloop/loss.hpp"
#include "hotloop/loss/divergence.hpp"
#include "hotloop/loss/head.hpp"
#include "hotloop/loss/router.hpp"
#include "hotloop/loss/shards.hpp"
#include "hotloop/match.hpp"
#include "hotloop/rows.hpp"
#include "hotloop/rows/route.hpp"
#include "hotloop/sparse.hpp"
