"""Archives that torch-model-archiver wrote, and a store that has them beside ours."""

import io
import json
import shutil
import tarfile
import zipfile

import pytest

from support.commands import run_archiver, run_tsllm
from support.models import ROOT
from tsllm.archive.ordinary import OrdinaryArchive, list_store, open_archive
from tsllm.errors import ModelError, SettingsError

MANIFEST = "MAR-INF/MANIFEST.json"
HANDLER = "import json, helper\ndef handle(data, context): return data\n"


@pytest.fixture
def make(tmp_path):
    (tmp_path / "extra/data").mkdir(parents=True)
    files = {"h.py": HANDLER, "c.yaml": "batchSize: 4\nhandler: {a: 1}", "extra/helper.py": "", "extra/data/x": "x"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def run(name="m", form="default", **options):
        options = {"extra_files": tmp_path / "extra", "config_file": tmp_path / "c.yaml"} | options
        return run_archiver(tmp_path / "store", name, tmp_path / "h.py", form, **options)

    return run


def problems(path):
    findings = json.loads(run_tsllm("doctor", path, "--json", cwd=path.parent).stdout)["findings"]
    return [each["message"] for each in findings if each["level"] != "ok" and each["check"] != "ports"]


@pytest.mark.parametrize("form", ["default", "zip-store", "tgz", "no-archive"])
def test_each_form(make, form, tmp_path):
    archive = open_archive(path := make("token_classifier", form, version="1.2.0-rc1"))
    assert (type(archive), archive.name, archive.version) == (OrdinaryArchive, "token_classifier", "1.2.0-rc1")
    assert archive.yaml == {"batchSize": 4, "handler": {"a": 1}}
    archive.files.unpack(out := tmp_path / "out")
    assert ((out / "h.py").read_text(), (out / "data/x").read_text()) == (HANDLER, "x")
    assert "an ordinary TorchServe archive" in run_tsllm("inspect", path).stdout
    assert json.loads(run_tsllm("inspect", path, "--json").stdout)["settings"] == {"batchSize": 4}
    assert problems(path) == []


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_unpacked_tar_and_an_archive_made_of_another(make, tmp_path):
    shutil.unpack_archive(make(form="tgz"), tmp_path / "outer", filter="data")
    assert open_archive(tmp_path / "outer").name == "m"
    (tmp_path / "outer/m" / MANIFEST).touch()  # the tar dates it 1970, which a zip cannot
    for form in ("default", "tgz"):
        archive = open_archive(make("again", form, extra_files=tmp_path / "outer/m"))
        archive.files.unpack(tmp_path / form)
        assert archive.name == open_archive(tmp_path / form).name == "again"


def test_torchserves_defaults_for_what_the_manifest_lacks(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "my-model.mar", "w") as archive:
        archive.writestr("./h.py", HANDLER)  # as bsdtar names it
    with pytest.raises(ModelError, match="names a handler"):
        open_archive(path)
    found = open_archive(path, "h.py")
    assert (found.name, found.version, found.yaml, found.model) == ("my_model", "1.0", {}, {"handler": "h.py"})
    assert found.files.read("h.py") == HANDLER.encode()


def test_continuous_batching_of_a_hugging_face_model_is_not_ours(make, tmp_path):
    (tmp_path / "c.yaml").write_text("continuousBatching: true")
    (tmp_path / "extra/config.json").write_text("{}")
    (tmp_path / "h.py").write_text(f"from tsllm import LLM\n{HANDLER}")
    assert isinstance(open_archive(make()), OrdinaryArchive)


def test_served_as(make):
    archive = open_archive(make())
    served = archive.served_as("other", {"maxBatchDelay": "50", "handler": "image_classifier"})
    assert (served.name, served.model["handler"]) == ("other", "image_classifier")
    assert (served.yaml, archive.model["handler"]) == (archive.yaml | {"maxBatchDelay": 50}, "h.py")
    for name, given in [("../x", {}), ("m", {"batchSize": 0}), ("m", {"batchSize": "many"}), ("m", {"dtype": "auto"})]:
        with pytest.raises(SettingsError):
            archive.served_as(name, given)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("m/../../x", tarfile.REGTYPE), ("/m/x", tarfile.REGTYPE), ("m/x", tarfile.SYMTYPE), ("m/x", tarfile.LNKTYPE)],
)
def test_a_tar_cannot_lead_outside(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, "../outside"
    with tarfile.open(tmp_path / "m.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO())
    with pytest.raises(ModelError, match=r"outside it|a link"):
        open_archive(tmp_path / "m.tar.gz")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (MANIFEST, "{", "damaged"),
        (MANIFEST, "[]", "must be an object"),
        (MANIFEST, "[" * 100_000, "damaged"),
        (MANIFEST, '{"model": {"handler": "h.py", "modelVersion": "../1"}}', "version cannot be"),
        (MANIFEST, '{"model": {"handler": "h.py", "configFile": "../c.yaml"}}', "lacks '../c.yaml'"),
        ("c.yaml", "a: [", "damaged"),
        ("c.yaml", "- a", "key: value"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_one_is_named(make, name, text, message):
    ((path := make(form="no-archive")) / name).write_text(text)
    (entry,) = list_store(path.parent)
    assert (entry.archive, message in str(entry.error)) == (None, True), entry.error


def test_a_tar_that_is_cut_short(make):
    data = (path := make(form="tgz")).read_bytes()
    for length in (0, len(data) // 2, len(data) - 4):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="damaged"):
            open_archive(path)


def test_the_doctor_finds_what_a_worker_would_lack(make, tmp_path):
    (tmp_path / "h.py").write_text(f"import absent_module\n{HANDLER}")
    (tmp_path / "r.txt").write_text("--no-index\nnumpy>=999  # ours\npywin32; os_name == 'nt'\n./local.whl\n")
    path = make(form="no-archive", requirements_file=tmp_path / "r.txt", serialized_file=tmp_path / "extra/data/x")
    (path / "x").unlink()
    for words, message in zip(("names 'x'", "absent_module", "numpy>=999"), problems(path), strict=True):
        assert words in message


def test_list_shows_every_kind_of_archive(make, old_archive, tiny_text, tmp_path):
    store = make().parent
    options = {"extra_files": tiny_text, "config_file": ROOT / "examples/model-config.yaml"}
    run_archiver(store, "stock", ROOT / "handlers/text.py", "no-archive", **options)
    run_tsllm("upgrade", old_archive(2, zipped=False))
    (store / "cut\x1b.mar").write_bytes(old_archive(1).read_bytes()[:5000])
    (store / "gone.mar").symlink_to("nowhere")
    for name in (".hidden.mar", "README.md"):
        (store / name).touch()
    (store / "not an archive").mkdir()
    rows = json.loads(run_tsllm("list", "--store", store, "--json").stdout)
    assert [(row["file"], row["name"], row["kind"], row["engine_state"]) for row in rows] == [
        ("cut\x1b.mar", None, "broken", None),
        ("gone.mar", None, "broken", None),
        ("m.mar", "m", "ordinary", None),
        ("stock", "stock", "tsllm-handler", None),
        ("v1.mar", "format-1", "tsllm", "older"),
        ("v2", "v2", "tsllm", "current"),
    ]
    table = run_tsllm("list", "--store", store).stdout
    assert [each in table for each in ("0.1.0 (older)", "cut short", "tsllm upgrade", "\x1b")] == [True] * 3 + [False]
    assert "Cannot read the model store" in run_tsllm("list", "--store", tmp_path / "absent").stderr
    assert "has no archives" in run_tsllm("list", "--store", store / "not an archive").stdout


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "distilbert", "architectures": ["DistilBertForTokenClassification"]},
        {"model_type": "vit", "architectures": ["ViTForImageClassification"]},
        {"model_type": "dinov2", "architectures": ["Dinov2Model"]},
        {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]},
        {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
        {"architecture": "resnet18", "num_classes": 1000},  # timm's
        None,
    ],
)
def test_a_build_of_another_kind_of_model_points_to_the_archiver(config, tmp_path):
    (path := tmp_path / ("config.json" if config else "model.onnx")).write_text(json.dumps(config))
    for model in [tmp_path] if config else [tmp_path, path]:
        assert "torch-model-archiver" in run_tsllm("build", model, "--name", "m", cwd=tmp_path).stderr
