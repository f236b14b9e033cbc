"""The lessons' widgets. Each runs real torch once, then lets the learner move through what happened."""

from gradclinic.course.widgets.ddp_timeline import timeline
from gradclinic.course.widgets.replica_stages import replicas
from gradclinic.course.widgets.stepper import step_through
from gradclinic.course.widgets.truth_table import switches

__all__ = ["replicas", "step_through", "switches", "timeline"]
