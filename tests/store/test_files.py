"""/v1/files."""

import gzip
import random
import sqlite3
import subprocess
from contextlib import closing

import openai
import pytest

from harness.cluster import eventually
from harness.loads.raw_http import MIB, PeakMemory, connect, head, reply
from tests.support.programs import require

KEY = {"authorization": "Bearer ours-secret-key-0123"}
FORM = "multipart/form-data; boundary=b"
FILE = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
PURPOSE = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
WHOLE = FILE + b"text\r\n" + PURPOSE + b"--b--\r\n"


def upload_head(size):
    headers = (f"authorization: {KEY['authorization']}", f"content-type: {FORM}")
    return head("POST", "/v1/files", *headers, f"content-length: {size}")


def unlisted(mesh):
    with closing(sqlite3.connect(mesh.database)) as connection:
        query = "SELECT id FROM tokenloom_files WHERE NOT is_listed AND expires_at > 0"
        return [id_ for (id_,) in connection.execute(query)]


def test_a_file_comes_back_as_it_was_and_only_to_its_key(either_mesh):
    client, stranger = either_mesh.client("ours"), either_mesh.client("theirs")
    content = random.Random(1).randbytes(700_000) + b"\r\n--"

    file = client.files.create(file=("día 1.jsonl", content), purpose="batch")

    assert (file.filename, file.bytes, file.purpose) == ("día 1.jsonl", len(content), "batch")
    assert file.expires_at - file.created_at == 7 * 86400
    for call in (stranger.files.retrieve, stranger.files.content, stranger.files.delete):
        with pytest.raises(openai.NotFoundError, match="another API key"):
            call(file.id)
    assert file not in stranger.files.list()
    assert client.files.wait_for_processing(file.id) == file
    assert client.files.content(file.id).content == content
    assert client.files.delete(file.id).deleted
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_a_list_is_paged_even_while_its_files_are_deleted(either_mesh):
    files = either_mesh.client("lister").files
    made = [files.create(file=(str(n), b"x" * n), purpose="batch") for n in range(5)]

    assert list(files.list(limit=2, order="asc")) == made
    assert list(files.list(purpose="batch_output")) == []
    assert files.content(made[0].id).content == b""
    assert [files.delete(file.id).id for file in files.list(limit=2)] == [f.id for f in made[::-1]]
    with pytest.raises(openai.BadRequestError, match="limit must be"):
        files.list(limit=0)


def test_expires_after_is_honoured_or_refused(batch_mesh):
    files = batch_mesh.client("ours").files

    def create(seconds):
        expiry = {"anchor": "created_at", "seconds": seconds}
        return files.create(file=("a", b"x"), purpose="batch", expires_after=expiry)

    with pytest.raises(openai.BadRequestError, match=r"expires_after.seconds .* --retention"):
        create(30 * 86400)
    file = create(60)
    assert file.expires_at == file.created_at + 60


@pytest.mark.slow
def test_curl_uploads_past_the_limit_of_other_bodies_in_little_memory(batch_mesh, tmp_path):
    require("curl")
    (path := tmp_path / "in.jsonl").write_bytes(content := random.Random(2).randbytes(40 * MIB))
    peaks = [PeakMemory(service) for service in (batch_mesh.gateway, batch_mesh.stores[0])]
    command = ["curl", "-qsf", "--noproxy", "*", "-H", f"authorization: {KEY['authorization']}"]
    url, files = f"{batch_mesh.gateway.url}/v1/files", batch_mesh.client("ours").files

    subprocess.check_output([*command, url, "-F", f"file=@{path}", "-F", "purpose=batch"])

    file = files.list().data[0]
    assert subprocess.check_output([*command, f"{url}/{file.id}/content"]) == content
    assert max(peak.added_mb for peak in peaks) < 30


@pytest.mark.parametrize(
    ("content_type", "body", "status", "message"),
    [
        ("application/json", b"{}", 400, "must be multipart/form-data"),
        (FORM, PURPOSE + b"--b--\r\n", 400, "file is required"),
        (FORM, FILE + b"text\r\n--b--\r\n", 400, "purpose is required"),
        (FORM, WHOLE.replace(b"batch", b"vision"), 400, "purpose must be 'batch', not 'vision'"),
        (FORM, WHOLE.replace(b'; filename="a"', b""), 400, "must be a file with a name"),
        (FORM, WHOLE[:-9], 400, "ends before the form's last boundary"),
        (FORM, FILE + b"text\r\n" + WHOLE, 400, "has the field 'file' twice"),
        (FORM, b"--c\r\n", 400, "not valid multipart/form-data"),
        (FORM, WHOLE.replace(b"batch", b"x" * 70_000), 413, "apart from `file`"),
    ],
    ids=range(9),
)
def test_a_bad_form_is_refused_and_leaves_nothing(batch_mesh, content_type, body, status, message):
    headers = KEY | {"content-type": content_type}

    response = batch_mesh.gateway.post("/v1/files", content=body, headers=headers)

    assert response.status_code == status and message in response.json()["error"]["message"]
    assert not unlisted(batch_mesh)


def test_a_compressed_form_is_decoded(batch_mesh):
    headers = KEY | {"content-type": FORM, "content-encoding": "gzip"}

    file = batch_mesh.gateway.post("/v1/files", content=gzip.compress(WHOLE), headers=headers)

    assert batch_mesh.client("ours").files.content(file.json()["id"]).content == b"text"


def test_a_file_past_the_limit_is_refused_before_it_is_sent(batch_mesh):
    with connect(batch_mesh.gateway.port, upload_head(201 * MIB)) as connection:
        status, body = reply(connection)

    assert status == 413 and "209715200 bytes" in body["error"]["message"]


def test_half_an_upload_is_not_a_file_and_goes_with_its_sender(batch_mesh):
    with connect(batch_mesh.gateway.port, upload_head(2 * MIB) + FILE + b"x" * MIB):
        (id_,) = eventually(lambda: unlisted(batch_mesh))
        with pytest.raises(openai.NotFoundError):
            batch_mesh.client("ours").files.retrieve(id_)

    eventually(lambda: not unlisted(batch_mesh))


def test_without_a_store_every_route_says_so(mesh):
    client = mesh.openai
    for call in (
        lambda: client.files.create(file=("a", b"x"), purpose="batch"),
        lambda: client.batches.create(input_file_id="a", endpoint="b", completion_window="24h"),
        client.files.list,
        client.batches.list,
        *(lambda c=c: c("a") for c in (client.files.content, client.files.delete)),
        *(lambda c=c: c("a") for c in (client.batches.retrieve, client.batches.cancel)),
    ):
        with pytest.raises(openai.BadRequestError, match=r"/v1/\w+ needs a store"):
            call()
