from types import SimpleNamespace

from outlast_api.launch import NodeSettings
from outlast_core.attempt import KeptSteps
from outlast_core.data.prepared import PreparedData, PreparedSource, Shard, Version
from outlast_core.output.log import CheckpointId
from outlast_core.output.manifest import Manifest
from outlast_core.planning.layout import Layout
from outlast_core.policy.actions import Keep, Launch, Share
from outlast_runtime import messages
from outlast_runtime.agent_links import AgentLinks, Link
from outlast_runtime.log_records import origin
from outlast_runtime.node_duty import NodeDuty
from tests.train.jobs import make_job

LAYOUT = Layout(dp=1, tp=1, stage_layers=(3,), micro_batch_size=1)


def test_a_rank_gets_the_whole_job_though_no_start_lists_its_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(origin, "attempt", origin.attempt)
    version = Version(size=2, stamp="")
    shard = Shard(prefix="tokens/a-shard", tokens=1, bin=version, idx=version)
    data = PreparedData(sequence_length=8, sources=[PreparedSource(field="", shards=[shard])])
    log = SimpleNamespace(job=make_job().model_copy(update={"data": data}), output=str(tmp_path))
    orders, forks = [], []
    agents = AgentLinks(SimpleNamespace(log=log, kept_steps=KeptSteps()), workers=1, token="unused")
    agents.links["node"] = Link(SimpleNamespace(send_encoded=orders.append), "unused")
    agents.carry_out(Launch(1, "train", ("node",), LAYOUT, None, (), None, None))
    (start,) = orders
    assert shard.prefix.encode() not in start

    names = dict.fromkeys(["token", "address", "node", "machine", "supervisor"], "unused")
    duty = NodeDuty(NodeSettings(**names, snapshot_folder=str(tmp_path / "s")), None, print, None)
    duty.take_up(SimpleNamespace(workers=1, data=data, output=log.output))
    duty.workers, duty.ready = SimpleNamespace(workers=[SimpleNamespace(send=forks.append)]), True
    duty.obey(messages.decode(start))
    duty.sweep()
    assert forks[0].start.attempt.job == log.job


def test_each_node_gets_each_snapshots_own_seal_once():
    agents = AgentLinks(SimpleNamespace(history=SimpleNamespace(backlog=dict)), 1, "unused")
    sent = {"a": [], "b": []}
    for node, orders in sent.items():
        agents.links[node] = Link(SimpleNamespace(send_encoded=orders.append), "unused")
    ids = [CheckpointId(1, 1, step) for step in range(4)]
    manifests = {
        id: Manifest(step=id.step, total_tokens=0, layout=LAYOUT, tensors={}, files=[])
        for id in ids
    }
    for held in ids[:2], ids[:2], ids[1:3], ids[3:]:
        for place, node in enumerate(sent):
            shares = frozenset(Share(id, place) for id in held)
            agents.carry_out(Keep(node, shares, ids[-1], {id: manifests[id] for id in held}))
            assert messages.decode(sent[node][-1]).shares == shares
    for orders in sent.values():
        seals = [seal for order in orders for seal in messages.decode(order).seals]
        assert len(seals) == len(ids)
        assert {seal.snapshot: seal.manifest for seal in seals} == manifests
