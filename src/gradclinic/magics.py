"""The cell magics that `%load_ext gradclinic` registers."""

from typing import Any

from gradclinic.ranks.cell import Cell


def register(ipython: Any) -> None:
    """Add the magics to a running IPython."""

    def ddp(line: str, source: str) -> None:
        """Run the cell on fresh processes that form a torch.distributed group.

        `rank`, `world_size` and `device` are ready, and what the cell uses from earlier cells is copied in.

        --ranks N           how many processes (2)
        --timeout S         stop after S seconds and say where each rank stands (60; inf for no limit)
        --backend B         gloo for the CPU or nccl for one GPU a rank (nccl if there are enough GPUs)
        --pull NAME[,NAME]  bring variables back, each as a list with one value per rank
        --explain           find the lines behind an autograd or DDP error
        --export FILE       write the cell as a torchrun script instead of running it
        """
        cell = Cell(ipython, line, source)
        if cell.options.export:
            cell.export()
        else:
            cell.finish(cell.run())

    ipython.register_magic_function(ddp, "cell")
