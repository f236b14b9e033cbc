"""Lesson 0's exercise."""

from gradclinic.course.check.questions import Prediction

EXERCISES = {
    "0.1": Prediction(
        {
            9: "That is the value of `loss`. `w.grad` is how fast the loss changes with `w`.",
            3: "That counts one of the two factors. `w` is both of them, and each adds its share.",
        }
    ),
}
