from ._backend import jit
from .controllers._builders import drc, drc_ons, gpc
from .controllers._drc import DRC
from .controllers._explore import drc_ons_unknown
from .controllers._features import spectral_basis
from .controllers._filtered_x import FilteredXLMS
from .controllers._states import load_state, save_state
from .core._context import Context
from .core._controller import Controller
from .core._cost import Cost
from .core._costs import Absolute, ConvexCost, Huber, Quadratic, VaryingQuadratic
from .core._signal import Constant, Seen, Signal, Source
from .core._sources import Adversary, Gaussian, RandomWalk, Replay, Sinusoid, SquareWave
from .core._status import Fault, GuardStatus, Phase, RunError, Status, StepInfo
from .domains._convex_set import Jacobian
from .domains._domain import Domain, Projection, Unconstrained
from .domains._metrics import Diagonal, Factored
from .domains._newton import ProjectionReport
from .domains._operator_norm import OperatorNormBall
from .domains._simple_sets import Ball, Box
from .evaluation._clairvoyant import clairvoyant
from .evaluation._hindsight import Hindsight, best_in_hindsight, regret, regret_curve
from .evaluation._loop_response import LoopResponse, loop_response
from .evaluation._simulate import Rollout, simulate
from .evaluation._task import Task
from .evaluation._theory import Theorem, drc_ons_theorem, policy_class, semi_ons_theorem
from .examples import plants
from .experiments._compare import compare
from .experiments._gradients import tune, worst_disturbance
from .experiments._load_sweep import load_sweep
from .experiments._plots import (
    plot_cost,
    plot_filter,
    plot_regret,
    plot_sensitivity,
    plot_sweep,
    plot_trajectory,
)
from .experiments._storage import load_results, save_results
from .experiments._summary import summary
from .experiments._sweep import sweep
from .learners._bounds import (
    coin_bound,
    energy_bound,
    ftrl_bound,
    parameter_free_bound,
    reduction_bound,
)
from .learners._coin import CoinBettor
from .learners._geometry import QuadraticNorms
from .learners._gradient_descent import GradientDescent
from .learners._learner import AffineLoss, Learner, Setting, Updates
from .learners._memory import AffineMemory, movement_adversary, play
from .learners._ons import OnlineNewtonStep
from .learners._optax import Optax
from .learners._parameter_free import ParameterFree, VaryingNormFTRL, parameter_free
from .learners._semi_ons import SemiONS
from .live._live import Live
from .systems._analysis import (
    as_drc_filter,
    decay,
    h_infinity_norm,
    invertibility_modulus,
    l1_operator_norm,
    markov_parameters,
)
from .systems._design import h_infinity, lqg, lqr
from .systems._identification import IdentifiedModel, identify
from .systems._linear_controller import LinearController, static_feedback
from .systems._plant import LinearSystem, NonlinearSystem, Plant
from .systems._riccati import solve_dare

__version__: str

__all__ = [
    "DRC",
    "Absolute",
    "Adversary",
    "AffineLoss",
    "AffineMemory",
    "Ball",
    "Box",
    "CoinBettor",
    "Constant",
    "Context",
    "Controller",
    "ConvexCost",
    "Cost",
    "Diagonal",
    "Domain",
    "Factored",
    "Fault",
    "FilteredXLMS",
    "Gaussian",
    "GradientDescent",
    "GuardStatus",
    "Hindsight",
    "Huber",
    "IdentifiedModel",
    "Jacobian",
    "Learner",
    "LinearController",
    "LinearSystem",
    "Live",
    "LoopResponse",
    "NonlinearSystem",
    "OnlineNewtonStep",
    "OperatorNormBall",
    "Optax",
    "ParameterFree",
    "Phase",
    "Plant",
    "Projection",
    "ProjectionReport",
    "Quadratic",
    "QuadraticNorms",
    "RandomWalk",
    "Replay",
    "Rollout",
    "RunError",
    "Seen",
    "SemiONS",
    "Setting",
    "Signal",
    "Sinusoid",
    "Source",
    "SquareWave",
    "Status",
    "StepInfo",
    "Task",
    "Theorem",
    "Unconstrained",
    "Updates",
    "VaryingNormFTRL",
    "VaryingQuadratic",
    "as_drc_filter",
    "best_in_hindsight",
    "clairvoyant",
    "coin_bound",
    "compare",
    "decay",
    "drc",
    "drc_ons",
    "drc_ons_theorem",
    "drc_ons_unknown",
    "energy_bound",
    "ftrl_bound",
    "gpc",
    "h_infinity",
    "h_infinity_norm",
    "identify",
    "invertibility_modulus",
    "jit",
    "l1_operator_norm",
    "load_results",
    "load_state",
    "load_sweep",
    "loop_response",
    "lqg",
    "lqr",
    "markov_parameters",
    "movement_adversary",
    "parameter_free",
    "parameter_free_bound",
    "plants",
    "play",
    "plot_cost",
    "plot_filter",
    "plot_regret",
    "plot_sensitivity",
    "plot_sweep",
    "plot_trajectory",
    "policy_class",
    "reduction_bound",
    "regret",
    "regret_curve",
    "save_results",
    "save_state",
    "semi_ons_theorem",
    "simulate",
    "solve_dare",
    "spectral_basis",
    "static_feedback",
    "summary",
    "sweep",
    "tune",
    "worst_disturbance",
]
