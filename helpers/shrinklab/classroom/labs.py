"""The labs that a command acts on: a roster's, or the caller's own."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from shrinklab.classroom import leftovers
from shrinklab.classroom.roster import Attendee
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift import kube
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace


@dataclass
class Labs:
    attendees: list[Attendee]
    connection: Connection | None
    cluster: kube.Cluster | None

    def __post_init__(self) -> None:
        self._unfinished = functools.cache(lambda name: folders.unfinished_uploads(self._bucket(name), ""))

    def _bucket(self, name: str) -> Connection:
        if self.connection is None:
            raise LabError("There is no S3 connection. Set the AWS_* variables to keys that reach the class's buckets.")
        return self.connection.with_bucket(name or self.connection.bucket)

    @contextmanager
    def bucket(self, attendee: Attendee) -> Iterator[tuple[Connection, leftovers.InBucket]]:
        with (s3 := self._bucket(attendee.bucket)).explained():
            yield s3, leftovers.in_bucket(s3, attendee.prefix, self._unfinished(attendee.bucket))

    def project(self, attendee: Attendee) -> kube.Cluster:
        return (self.cluster or kube.Cluster()).within(attendee.namespace)


@contextmanager
def open_labs(settings: Settings, roster: list[Attendee] | None) -> Iterator[Labs]:
    """Connect to the roster's labs, or with no roster to the caller's own."""
    cluster = kube.Cluster(settings.cluster.namespace) if kube.available() else None
    with ExitStack() as stack:
        connection = Connection.from_variables()
        if roster is None:
            roster = [Attendee("you", cluster.namespace if cluster else "", "", settings.storage.s3_prefix)]
            connection = stack.enter_context(minio.connect(Workspace(settings.workspace)))
        yield Labs(roster, connection, cluster)
