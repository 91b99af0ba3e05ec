"""An INCR workload for redis-py that detects lost and duplicated writes."""

import contextlib
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from cluster import SLOTS_PER_PARTITION, wait_until
from redis import Redis, RedisCluster
from redis.crc import key_slot
from redis.exceptions import RedisClusterException, RedisError

ROUND_INTERVAL_SECONDS = 0.02
# One hash tag for each of the 16 partitions of the `default` table.
HASH_TAG_BY_PARTITION = {key_slot(b"%d" % hash_tag) // SLOTS_PER_PARTITION: hash_tag for hash_tag in range(200)}


class CounterWorker:
    """Increments one counter in each partition through `client`, and checks every value that INCR returns.

    `may_resend` is true if `client` resends a command whose reply was lost, which can apply a write twice.
    """

    def __init__(self, client: Redis | RedisCluster, *, may_resend: bool) -> None:
        self.client = client
        self.may_resend = may_resend
        keys = [f"{{{hash_tag}}}{uuid.uuid4()}" for hash_tag in HASH_TAG_BY_PARTITION.values()]
        self.acknowledged_values = dict.fromkeys(keys, 0)
        # For each key, the number of failed increments that may have been applied and have not been observed yet.
        self.in_doubt_counts = dict.fromkeys(keys, 0)
        self.errors: list[Exception] = []
        self.successful_round_count = 0
        self.future: Future[None] | None = None

    def run(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(ROUND_INTERVAL_SECONDS):
            # Build a list, so that `all` does not skip the remaining keys after a failure.
            successes = [self.increment_counter(key) for key in self.acknowledged_values]
            if all(successes):
                self.successful_round_count += 1

    def increment_counter(self, key: str) -> bool:
        """Increments `key`, and returns whether the command succeeded."""
        try:
            value = self.client.incr(key)
        except (RedisError, RedisClusterException) as error:
            self.errors.append(error)
            self.in_doubt_counts[key] += 1
            return False

        expected_value = self.acknowledged_values[key] + 1
        extra_increments = value - expected_value
        assert extra_increments >= 0, f"lost write: INCR {key} returned {value}, expected at least {expected_value}"
        if not self.may_resend:
            max_value = expected_value + self.in_doubt_counts[key]
            assert value <= max_value, f"duplicate write: INCR {key} returned {value}, expected at most {max_value}"
        self.acknowledged_values[key] = value
        self.in_doubt_counts[key] -= extra_increments
        return True


def wait_for_progress(workers: list[CounterWorker]) -> None:
    """Waits until every worker has written to every partition since this call. Re-raises a worker's exception."""
    # The current round may have started before this call, so only the second round proves progress.
    target_round_counts = {worker: worker.successful_round_count + 2 for worker in workers}

    def has_progressed_or_exited(worker: CounterWorker) -> bool:
        return worker.successful_round_count >= target_round_counts[worker] or worker.future.done()

    wait_until("every worker has written to every partition", lambda: all(map(has_progressed_or_exited, workers)))
    for worker in workers:
        if worker.future.done():
            worker.future.result()


@contextlib.contextmanager
def run_workload(workers: list[CounterWorker]) -> Iterator[None]:
    """Runs each worker on its own thread during the `with` block, and waits for progress before and after the block."""
    stop_event = threading.Event()
    with ThreadPoolExecutor(len(workers)) as executor:
        try:
            for worker in workers:
                worker.future = executor.submit(worker.run, stop_event)
            wait_for_progress(workers)
            yield
            wait_for_progress(workers)
        finally:
            stop_event.set()
    for worker in workers:
        worker.future.result()
