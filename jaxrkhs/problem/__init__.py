"""What is to be solved, the bound on a candidate's error, and the result. Nothing here knows of methods."""

from .basis import Basis, Frame
from .certificate import certify, certify_by_floor, certify_known, certify_zero
from .iterate import CAUTION, Iterate, better, measure, row_sums, tighten
from .problem import Problem
from .ridge import Point, RidgeProblem, Start
from .solution import Extras, History, Model, Solution, Status, Tuning
