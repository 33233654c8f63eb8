"""deploy/s3/policy.json, on real MinIO."""

import boto3
import httpx
import pytest
from botocore.exceptions import ClientError

from orchestrator import StorageError
from orchestrator.storage.location import open_store
from orchestrator.storage.store import ObjectMissing
from orchestrator.testing import Sandbox
from tests.deploy.tools import DEPLOY, program, run_with_mc
from tests.support.s3 import PASSWORD, USER
from tests.support.samples import picture


@pytest.fixture
def as_root(s3, bucket, tmp_path, monkeypatch):
    """Afterwards, the environment has the credentials of the user with the policy."""
    program("minio")
    run_with_mc(
        ["sh", DEPLOY / "compose/bucket.sh", DEPLOY / "s3/policy.json"],
        tmp_path,
        S3_URL=s3.env["AWS_ENDPOINT_URL"],
        S3_ROOT_USER=USER,
        S3_ROOT_PASSWORD=PASSWORD,
        S3_PASSWORD="limited-password",
    )
    root = boto3.Session().client("s3")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "orchestrator")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "limited-password")
    return root


def test_the_policy_is_enough_for_jobs_links_and_erasure(as_root, orchestrator_databases):
    with (
        orchestrator_databases.fresh() as url,
        Sandbox(url, "s3://orchestrator/generations") as sandbox,
    ):
        client = sandbox.client
        jobs = client.enqueue_many([{"prompt": "a", "route": "image", "inputs": [picture()]}] * 2)
        sandbox.drain()
        [output] = client.get(jobs[0].id).outputs
        assert httpx.get(client.url(output)).content == client.read(output)

        assert client.erase(owner="default").objects == 6
        with pytest.raises(ObjectMissing):
            client.read(output)
    assert not as_root.list_objects_v2(Bucket="orchestrator", Prefix="generations/")["KeyCount"]


def test_it_allows_nothing_outside_the_prefix(as_root, bucket):
    theirs = {"Bucket": "orchestrator", "Key": "generations-old/a"}
    as_root.put_object(**theirs, Body=b"kept")
    limited = boto3.Session().client("s3")
    for action, arguments in (
        *((limited.get_object, theirs), (limited.put_object, theirs)),
        (limited.delete_object, theirs),
        (limited.list_objects_v2, {"Bucket": "orchestrator"}),
        (limited.list_objects_v2, {"Bucket": "orchestrator", "Prefix": "generations"}),
        (limited.put_object, {"Bucket": bucket.name, "Key": "generations/a"}),
        (limited.delete_bucket_policy, {"Bucket": "orchestrator"}),
    ):
        with pytest.raises(ClientError, match="AccessDenied"):
            action(**arguments)
    with pytest.raises(StorageError, match="AccessDenied"):
        open_store("s3://orchestrator/elsewhere").put("a", b"", "image/png")
    assert as_root.get_object(**theirs)["Body"].read() == b"kept"
