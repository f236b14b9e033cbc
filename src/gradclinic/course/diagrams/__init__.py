"""The lessons' diagrams of mechanisms that no graph picture shows."""

from gradclinic.course.diagrams.replicating import data_parallel
from gradclinic.course.diagrams.saving import saved_tensor
from gradclinic.course.diagrams.syncing import ddp_step

__all__ = ["data_parallel", "ddp_step", "saved_tensor"]
