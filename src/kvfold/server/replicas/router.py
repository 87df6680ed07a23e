"""Prefix affinity, as a Ray Serve request router."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from kvfold.server.replicas.affinity import Affinity, prefix_marks


class PrefixRouter(RequestRouter):
    queue_len_response_deadline_s = 1.0  # Ray's 0.1 s would pass over a replica just for being busy with a step

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affinity: Affinity[ReplicaID] = Affinity()
        # Ray's own counts expire during a long reply, and lag behind a short one. The front is the only sender.
        self._in_flight: Counter[ReplicaID] = Counter()
        self._unsent: Counter[ReplicaID] = Counter()  # chosen, but not yet sent: a burst is routed in one go

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None or not pending_request.args or not candidate_replicas:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # if none of them answers
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {id: self._in_flight[id] + self._unsent[id] for id in replicas}
        marks = prefix_marks(pending_request.args[0])
        self._affinity.keep_only(replicas)
        ranked = self._affinity.rank(marks, loads)

        self._affinity.record(marks, ranked[0])  # at once, so that requests which arrive together stay together
        self._unsent[ranked[0]] += 1
        pending_request.future.add_done_callback(lambda _: self._sent(ranked[0]))
        return [[replicas[id]] for id in ranked]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: object) -> None:
        if pending_request.args:  # Ray may have had to take a later choice
            self._affinity.record(prefix_marks(pending_request.args[0]), replica_id)

    def on_send_request(self, replica_id: ReplicaID) -> None:
        super().on_send_request(replica_id)
        self._in_flight[replica_id] += 1

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._in_flight -= Counter([replica_id])

    def _sent(self, replica_id: ReplicaID) -> None:
        self._unsent -= Counter([replica_id])
