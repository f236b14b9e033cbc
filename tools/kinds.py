"""Write docs/kinds.md from the docstrings of `explain`'s rules.

usage: python tools/kinds.py
"""

import inspect
from pathlib import Path

from gradclinic.explain.rules import all_rules

PAGE = Path(__file__).parents[1] / "docs/kinds.md"
INTRODUCTION = """\
<!-- tools/kinds.py writes this page from the docstrings in src/gradclinic/explain/rules. -->
# Kinds of finding

Each example gets a finding of its kind from [`explain`](explain.md). One that takes `rank` runs on two ranks.
They share these imports:

```python
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import gradclinic
```
"""
UNKNOWN = """\
## `unknown`

The error is none of these, or a rank timed out, crashed, exited or was stopped. No line is given as a cause.
"""


def entry(rule):
    lesson = f"Lesson: [{rule.lesson}](../notebooks/{rule.lesson}.ipynb)"
    return f"## `{rule.kind}`\n\n{inspect.getdoc(inspect.getmodule(rule))}\n\n{lesson}\n"


def page():
    return "\n".join([INTRODUCTION, *map(entry, all_rules()), UNKNOWN])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
