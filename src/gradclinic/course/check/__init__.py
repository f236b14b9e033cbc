"""Checks for exercises. Each one runs the code and judges what it did; none holds an answer."""

from gradclinic.course.check.questions import against_torch, line, prediction
from gradclinic.course.check.training import repair
from gradclinic.course.check.verdict import Verdict

__all__ = ["Verdict", "against_torch", "line", "prediction", "repair"]
