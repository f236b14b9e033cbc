"""Getting a learner started: `gradclinic lab` and `gradclinic doctor`."""
