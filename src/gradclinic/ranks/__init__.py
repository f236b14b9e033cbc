"""Start, watch and stop the processes of a `torch.distributed` group; carry code in and output back.

    your process                 fork server                    one process per rank
    launcher.py  <- link.py ->   server.py     <- pipes ->      worker.py

`parcel` packs what travels, `outcome` decides which rank is to blame, and `cell` builds `%%ddp` on top.
"""

from gradclinic.ranks.launcher import launch, run_ranks
from gradclinic.ranks.outcome import Failure, Launch, Output, RankError
from gradclinic.ranks.this_rank import post, rank_device

__all__ = ["Failure", "Launch", "Output", "RankError", "launch", "post", "rank_device", "run_ranks"]
