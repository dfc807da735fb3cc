"""The mock S3 server that the benchmarks depend on."""

import pytest
from support.generated_s3 import GeneratedDataset, load_samples, start_generated_s3

import boxscore
from boxscore.storage import Directory

pytestmark = pytest.mark.integration


def test_listings_support_pages_prefixes_and_delimiters():
    dataset = GeneratedDataset(10_000_000, load_samples(), labels="voc")
    with start_generated_s3(dataset) as server:
        client = server.client
        assert client.ls("generated") == ["generated/test", "generated/train", "generated/val"]
        assert len(client.ls("generated/train")) == 9998
        files = client.find("generated/train/05000", detail=True)
        assert len(files) == 2000
        contents = client.cat(list(files)[:60])
        assert all(len(content) == files[path]["size"] for path, content in contents.items())
        assert len({content for path, content in contents.items() if path.endswith(".jpg")}) == 30
        assert server.get_read_counts() == [30, 30]

        path, content = min(contents.items())
        assert client.cat_file(path, start=2, end=10) == content[2:10]
        server.delete_key(path.removeprefix("generated/"))
        assert not client.exists(path)


@pytest.mark.parametrize("labels", ["csv", "voc"])
def test_the_dataset_is_labelled_and_other_buckets_are_writable(labels, s3, bucket, monkeypatch):
    dataset = GeneratedDataset(50, load_samples(), labels)
    with start_generated_s3(dataset, upstream_endpoint=s3.endpoint) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        inspection = boxscore.inspect(server.url)
        Directory(bucket).write("file", b"content" * 100_000)
    assert inspection.manifest["split"].to_pylist() == ["test"] * 5 + ["train"] * 40 + ["val"] * 5
    assert inspection.problems.to_pylist() == []
    assert s3.client.cat_file(f"{bucket}/file") == b"content" * 100_000
