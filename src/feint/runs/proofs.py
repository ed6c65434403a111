"""The stored proofs beside the stored attacks: what is proved, what is broken, and what is neither."""

from collections.abc import Iterator, Sequence
from functools import cache

from feint.core.attacks.verdict import NO_GRADIENT
from feint.core.task import Record, Task
from feint.runs.manifest import JobSpec
from feint.runs.store import Store


class Proofs:
    """For the jobs of one study."""

    def __init__(self, task: Task, jobs: Sequence[JobSpec], store: Store) -> None:
        self.task, self.jobs, self.store = task, jobs, store
        self.proving = [job for job in jobs if job.role == "proof"]
        self._proved = cache(self._proved_by)

    def broken(self, job: JobSpec) -> set[str]:
        """The examples that any job has seen fail inside this one's threat."""
        threat = job.key.threat
        return {
            record["example"]
            for other in self.jobs
            if other.subject == job.subject
            for record in self.store.records(other.id)
            if record.get("state") == "broken"
            and "other_input" not in record
            and (threat.contains(other.key.threat) or threat.holds(record, other.key.threat))
        }

    def _proved_by(self, place: int) -> set[str]:
        job = self.proving[place]
        proved = {record["example"] for record in self.store.records(job.id) if record["proved"]}
        # A statistical proof may err, and so may the vote that contradicts it.
        if (both := proved & self.broken(job)) and "error" not in job.settings:
            raise RuntimeError(
                f"{min(both)} is both proved and broken by {job.description}. One of the two is wrong, so "
                "the run has no figures; please report this"
            )
        return proved - both

    def proved(self, job: JobSpec) -> set[str]:
        """The examples that are proved for a threat that holds this job's."""
        return set().union(
            *(
                self._proved(place)
                for place, other in enumerate(self.proving)
                if other.subject == job.subject and other.key.threat.contains(job.key.threat)
            )
        )

    def records(self, job: JobSpec) -> Iterator[Record]:
        """A job's records, with the states that the whole run gives them."""
        proved = self.proved(job) if job.attacks else set()
        broken = self.broken(job) if job.role == "proof" else set()
        for record in self.store.records(job.id):
            example = record["example"]
            if job.role == "proof":
                state = "proved" if example in proved else "broken" if example in broken else "undecided"
                record |= {"proved": example in proved, "state": state}
            elif (
                example in proved
                and "other_input" not in record
                and record.get("unknown") in (None, NO_GRADIENT)
            ):
                record = (self.task.unattacked(record) if "unknown" in record else record) | {
                    "state": "proved"
                }
            yield record

    def counterexamples(self, job: JobSpec) -> Iterator[Record]:
        """What a proof broke by itself, as an attack's records."""
        found = (record for record in self.store.records(job.id) if record.get("state") == "broken")
        return ({name: value for name, value in record.items() if name != "proved"} for record in found)
