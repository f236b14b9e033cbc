"""Does `%%ddp` always end, and cleanly? Time each way of failing, then launch many times in one kernel."""

import argparse
import time

from ranks import STEP, family, kernel, megabytes, timed, wait_for

DDP = "%%ddp --backend gloo\n"
FAILURES = {
    "raises, peer in a collective": "if rank: raise ValueError\ndist.barrier()",
    "raises, peer busy": "if rank: raise ValueError\nwhile True: pass",
    "aborts in C++": "dist.all_reduce(torch.ones(10 + 1000 * rank))",
    "is killed, peer in a collective": "if rank: os.kill(os.getpid(), 9)\ndist.barrier()",
    "is killed, peer busy": "if rank: os.kill(os.getpid(), 9)\nwhile True: pass",
}
INTERRUPTED = {"hang": "if rank: dist.barrier()\ntime.sleep(99)", "flood of prints": "while True: print(1)"}


def interrupt(manager, client, folder, body):
    request = client.execute(f"{DDP}open(f'at{{rank}}', 'w').close()\n{body}", stop_on_error=False)
    wait_for(lambda: len(list(folder.glob("at?"))) == 2)
    time.sleep(0.5)
    start = time.perf_counter()
    manager.interrupt_kernel()
    reply = client.get_shell_msg(timeout=60)
    seconds = time.perf_counter() - start
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (request, "KeyboardInterrupt")
    for marker in folder.glob("at?"):
        marker.unlink()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1000)
    launches = parser.parse_args().launches
    with kernel(f"{STEP}%load_ext gradclinic") as (manager, client, folder):
        timed(client, f"{DDP}step('train');")
        print("| a rank | until the prompt is back, worst of 3, s |\n|---|--:|")
        for name, body in FAILURES.items():
            print(f"| {name} | {max(timed(client, DDP + body, 'error') for _ in range(3)):.2f} |")
        for name, body in INTERRUPTED.items():
            worst = max(interrupt(manager, client, folder, body) for _ in range(3))
            print(f"| is interrupted in a {name} | {worst:.2f} |")

        print("\n| launches | slowest, s | PSS, MB | descriptors | threads | processes | temporary files |")
        print("|--:|--:|--:|--:|--:|--:|--:|")
        slowest = 0
        for count in range(1, launches + 1):
            fails = count % 50 == 25
            cell = f"{DDP}step({'fail' if fails else 'train'!r});"
            slowest = max(slowest, timed(client, cell, "error" if fails else "ok"))
            if count == 1 or count % max(launches // 4, 1) == 0:
                processes = family(manager)
                held = [sum(p.num_fds() for p in processes), sum(p.num_threads() for p in processes)]
                counts = " | ".join(map(str, [*held, len(processes), len(list(folder.iterdir()))]))
                print(f"| {count} | {slowest:.2f} | {megabytes(manager):.1f} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
