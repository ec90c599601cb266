"""On a phone the default is Android's own library, and the built-in engine serves the rest."""

import shutil
import subprocess

import pytest

from execubench.compare.arms import arm_plan, parse_arm
from execubench.compare.planning import plan_sweep
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.target import farm_targets
from execubench.engines.aar.build import WITNESS, ensure_bionic
from execubench.engines.aar.libraries import CORE, CXX, FBJNI
from execubench.engines.wire.self_test import ON_VULKAN
from execubench.errors import UnavailableError
from execubench.models.resolve import resolve_model
from execubench.pipeline.benchmark import planned_run
from execubench.plans.assembly import tracks_of
from execubench.plans.load import load_plan
from execubench.plans.targets import engine_line
from execubench.schemas.comparison import ComparePlan
from execubench.schemas.plan import Plan
from tests.stand_in.phone import COOL, attached_phone
from tests.support import EXTERNAL, PROGRAMS, SMALL, TINY, skip
from tests.support.local_runs import cells_of, planned_jobs
from tests.support.maven import X86, publish_executorch
from tests.support.runner_forms import aar_engine, why_missing

pytestmark = pytest.mark.slow

PAID = {"devices": ["farm:pixel-10"], "workloads": ["tensor"], "max_device_minutes": 500}


@pytest.fixture(autouse=True)
def android_runtime(monkeypatch):
    """Planning calls nothing of AWS's, so the tests' loopback endpoint can count as the real one."""
    monkeypatch.setattr(Site, "rehearsal", False)
    if reason := why_missing("aar"):
        skip(reason)


def engines_of(store, model, **settings):
    with planned_run(Plan.model_validate(PAID | {"models": [str(model)]} | settings), store, dry_run=True) as planned:
        return [engine_line(job.target).partition(": ")[2] for job in planned.first.paid_jobs], planned


@pytest.mark.parametrize(
    ("model", "settings", "line"),
    [
        (SMALL, {}, "aar, ExecuTorch 1.5.1 (the default)"),
        (TINY, {"workloads": ["smoke"]}, "aar, ExecuTorch 1.5.1 (the default)"),
        (EXTERNAL, {}, "builtin, ExecuTorch 1.5.1 (Android's library takes no .ptd file)"),
        (PROGRAMS / "unplanned.pte", {}, "builtin, ExecuTorch 1.5.1 (Android's library can't run forward: it leaves"),
        (SMALL, {"workloads": [{"name": "tensor", "profile": True}]}, "builtin, ExecuTorch 1.5.1 (aar can't be used"),
        (SMALL, {"backend_options": {"A.b": 1}}, "builtin, ExecuTorch 1.5.1 (aar can't be used: it has no use for"),
        (SMALL, {"runtimes": "1.6.0"}, "builtin, ExecuTorch 1.6.0 (aar can't be used: ExecuTorch 1.6.0 has no AAR"),
    ],
)
def test_one_line_says_which_engine_a_paid_phone_gets_and_why(maven, store, model, settings, line):
    publish_executorch(maven)
    (found,), planned = engines_of(store, model, **settings)
    assert found.startswith(line)
    assert planned.preview().blockers == []


def test_the_aar_with_vulkan_is_fetched_only_for_a_model_that_needs_it(maven, store, tmp_path):
    for flavour in ("", "-vulkan"):
        publish_executorch(maven, flavour)
    for model, count in ((SMALL, 1), (ON_VULKAN, 2)):
        assert engines_of(store, model)[0] == ["aar, ExecuTorch 1.5.1 (the default)"]
        assert len(list(tmp_path.glob("environments/maven/*.aar"))) == count


def test_no_minutes_are_paid_for_builtin_because_the_aar_is_out_of_reach(store):
    _, planned = engines_of(store, SMALL)
    assert "--engine builtin" in planned.preview().blockers[0]
    with pytest.raises(UnavailableError, match=r"Can't fetch org\.pytorch:executorch-android:1\.5\.1"):
        planned.campaign.gate()
    assert engines_of(store, SMALL, engine="builtin")[1].preview().blockers == []


def test_a_campaign_stays_on_builtin_when_its_version_gets_an_aar(maven, store):
    settings = {"runtimes": "1.6.0", "farm": {"campaign": "first"}}
    _, planned = engines_of(store, SMALL, **settings)
    LedgerFile(store, False).update(planned.campaign.models.record)
    publish_executorch(maven, version="1.6.0")
    assert engines_of(store, SMALL, **settings)[0] == ["builtin, ExecuTorch 1.6.0 (as the campaign began)"]
    assert engines_of(store, SMALL, **settings | {"farm": {"campaign": "next"}})[0][0].startswith("aar")


def test_both_arms_leave_aar_if_one_must(maven):
    publish_executorch(maven)
    plan = ComparePlan(a=parse_arm("1.5.1"), b=parse_arm("1.6.0"), models=[str(SMALL)], devices=["farm:pixel-10"])
    pair = [farm_targets("farm:pixel-10", arm_plan(plan, arm), Site(None))[0] for arm in (plan.a, plan.b)]
    (planned,) = plan_sweep(plan, [pair], lambda entry: resolve_model(entry, None), None)
    assert [each.engine.name for each in pair] == ["aar", "builtin"]
    assert [arm.launch.runtime.engine for arm in planned.spec.arms] == ["builtin", "builtin"]


def test_the_pilot_times_the_same_work_on_both_engines():
    tracks = {track.name: plan for track, plan in tracks_of(load_plan("p1"))}
    assert tracks["engines"] == tracks["fixed-performance-off"].model_copy(update={"engine": "builtin"})


@pytest.fixture
def fetched_aar(maven):
    """It is in the cache before the test enters a namespace with no network."""
    from execubench.engines.aar.libraries import official_aar

    publish_executorch(maven, abi="x86_64")
    official_aar("1.5.1")
    own = [file for file in aar_engine().binary.hashes if file.name in (CORE, CXX, FBJNI, "runner", WITNESS)]
    return ensure_bionic([*own, *X86.iterdir()])


@pytest.mark.parametrize("works", [True, False])
def test_a_local_phone_gets_builtin_if_aar_fails_its_self_test(fetched_aar, request, store, works):
    dumps = {name: text.replace("arm64-v8a,armeabi-v7a", "x86_64") for name, text in COOL.items()}
    with attached_phone(request.getfixturevalue("lab"), dumps=dumps) as phone:
        if works:
            system = shutil.copytree(fetched_aar, phone.root / "system/lib64")
            subprocess.run(["chmod", "-R", "a+rX", system], check=True, timeout=30)
        work = [{"name": "tensor", "rows": 1}]
        (job,) = planned_jobs(store, SMALL, work, devices="adb", threads=None)[1]
        (ours, apps) = cells_of(store, SMALL, work, devices="adb", threads=[1, "app"])
        assert phone.leftovers() == []
    expected = "aar, ExecuTorch 1.5.1 (the default)" if works else "builtin, ExecuTorch 1.5.1 (aar failed its self-test"
    assert expected in engine_line(job.target)
    assert job.spec.runtime.threads, "it is counted once, and is in the key"
    assert (ours.state, apps.state, apps.key.runtime.threads) == ("measured", "measured", 4)
    assert any("thread count for this model is 4" in each for each in ours.caveats)
    assert not any("thread count" in each for each in apps.caveats)
