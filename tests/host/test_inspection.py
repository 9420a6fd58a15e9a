"""The tools that people type to look at a device."""

import json
import re

import pytest

from vmlab.daemon import wait_until

pytestmark = pytest.mark.usefixtures("nothing_to_explain")

DEVICE = "/sys/class/infiniband/pvroce0"


def test_the_tools_agree_with_libibverbs(copy_host):
    guid = re.search(r"node_guid:\s+(\S+)", copy_host.run("ibv_devinfo"))[1]
    assert re.search(f"Node GUID: 0x{guid.replace(':', '')}.*State: Active.*Ethernet", copy_host.run("ibstat"), re.S)
    assert re.search(r"ffff:7f00:0001.*4: ACTIVE.*Ethernet", copy_host.run("ibstatus"), re.S)
    assert re.search(f'OpenFabrics .*NodeGUID={guid} .*"pvroce0"', copy_host.run("lstopo-no-graphics -v"))
    assert re.search(f"pvroce0: node_type ca .*node_guid {guid} ", copy_host.run("rdma dev"))
    assert "link pvroce0/1 state ACTIVE physical_state LINK_UP netdev lo" in copy_host.run("rdma link")


def test_every_gid_slot_has_its_files(copy_host):
    slots = int(re.search(r"gid_tbl_len:\s+(\d+)", copy_host.run("ibv_devinfo -v"))[1])
    gids = copy_host.run(f"cd {DEVICE}/ports/1; for n in $(seq 0 {slots - 1}); do "
                         "read gid <gids/$n; read type <gid_attrs/types/$n; read ndev <gid_attrs/ndevs/$n; "
                         "echo $gid $type $ndev; done").splitlines()
    assert gids[0] == "0000:0000:0000:0000:0000:ffff:7f00:0001 RoCE v2 lo"
    assert gids[2:] == [":".join(["0000"] * 8)] * (slots - 2)


def test_the_device_link_leads_to_a_pci_function(copy_host):
    address = copy_host.run(f"basename $(realpath {DEVICE}/device)").strip()
    assert re.fullmatch(r"\w{4}:\w\w:\w\w\.\d", address)
    assert copy_host.run(f"cd /sys/bus/pci/devices/{address}; cat numa_node infiniband/*/node_desc") == "-1\npvroce\n"
    assert address in copy_host.run("ls /sys/bus/pci/devices").split()
    assert re.search(rf'{address}.*\n +OpenFabrics .*"pvroce0"', copy_host.run("lstopo-no-graphics -v"))
    assert {"pvroce0", "rdma_cm"} <= set(copy_host.run("ls /dev/infiniband").split())


def test_the_counters_are_up_to_date(host):
    def counts():
        files = f"{DEVICE}/ports/1/counters/port_rcv_data {DEVICE}/ports/1/hw_counters/rcvd_pkts"
        return [int(word) for word in host.run(f"cat {files}").split()]

    before = counts()
    host.run_pair("ibv_rc_pingpong -g 0 -n 100", "ibv_rc_pingpong -g 0 -n 100 127.0.0.1")
    totals = host.daemon.counters("pvroce0")
    assert counts() == [totals["rx_bytes"] // 4, totals["rx_packets"]] and totals["rx_packets"] >= before[1] + 200
    assert f"rcvd_pkts {totals['rx_packets']} " in host.run("rdma statistic show link pvroce0/1")


def test_rdma_resource_lists_a_programs_objects(copy_host):
    def show(kind):
        return json.loads(copy_host.run(f"rdma -j resource show {kind}"))

    with copy_host.serve("rping -s -a 127.0.0.1 -p 7200"), copy_host.start("exec rping -c -a 127.0.0.1 -p 7200"):
        wait_until(lambda: [qp["state"] for qp in show("qp link pvroce0/1")] == ["RTS"] * 2, "the QPs")
        one, other = show("qp link pvroce0/1")
        assert (one["lqpn"], one["type"], one["comm"]) == (other["rqpn"], "RC", "rping")
        assert sorted(each["state"] for each in show("cm_id link pvroce0/1")) == ["CONNECT", "CONNECT", "LISTEN"]
        summary = show("pvroce0")[0]
        assert (summary["qp"], summary["ctx"]) == (2, 2)
        assert all(summary[kind] == len(show(f"{kind} dev pvroce0")) > 0 for kind in ("pd", "cq", "mr", "ctx"))
