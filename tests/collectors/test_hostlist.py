from pathlib import Path

import pytest

from gputop.collectors.ssh.hostlist import expand_hosts, parse_host, read_host_file
from gputop.errors import GputopError


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[01-03,09],login", "gpu01 gpu02 gpu03 gpu09 login"),
        ("ml@r[1-2]n[9-10].lab", "ml@r1n9.lab ml@r1n10.lab ml@r2n9.lab ml@r2n10.lab"),
        ("a, b a,", "a b"),
        ("[::1]:22,fe80::1%eth0,10.0.0.[1-2]", "[::1]:22 fe80::1%eth0 10.0.0.1 10.0.0.2"),
    ],
)
def test_lists_and_ranges_are_read_as_slurm_reads_them(text, hosts):
    assert expand_hosts([text]) == hosts.split()


def test_a_port_is_told_from_the_end_of_an_ipv6_parse_host():
    assert [parse_host(host) for host in ("a@b.org@n1:2222", "ml@[::1]:22", "2001:db8::22", "ssh://n1:23")] == [
        ("a@b.org@n1", "2222"),
        ("ml@::1", "22"),
        ("2001:db8::22", None),
        ("n1", "23"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-oProxyCommand=x", "leading -"),
        *((host, "is not a host") for host in ("ml@-v", "a;b", "$(id)", "a`b`", "n[1-", "n\x1b[2J", "n:70000")),
        ("n[4-1]", "runs backwards"),
        ("n[1-999999999999]", "over 2,048 hosts"),
        ("n" + "[1]" * 2000, "too long"),
    ],
)
def test_what_is_no_host_is_refused_with_the_cause(text, cause):
    with pytest.raises(GputopError, match=cause):
        expand_hosts([text])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hosts_file_may_be_mpis_and_saved_on_windows(encoding):
    text = '# Zoë\'s\r\n\r\nn1 slots=8 max_slots=8\r\n  n[2-3]\t# new\r\nn1\r\nn4 slots = 2\r\n"n5",n6'
    (path := Path("hosts")).write_bytes(text.encode(encoding))
    assert expand_hosts(read_host_file(path)) == ["n1", "n2", "n3", "n4", "n5", "n6"]


def test_a_bad_line_of_a_hosts_file_is_named():
    (path := Path("hosts")).write_text("n1\n-n2\n")
    with pytest.raises(GputopError, match="hosts, line 2: '-n2'"):
        read_host_file(path)


def test_a_number_that_may_be_mpichs_count_of_processes_is_not_taken_for_a_port():
    (path := Path("hosts")).write_text("n1:2222\nn2:22\nssh://n3:8\nml@n4:8\n")
    assert len(read_host_file(path)) == 4
    path.write_text("n1\nn2:8\n")
    with pytest.raises(GputopError, match=r"line 2: .*MPICH.*ssh://n2:8"):
        read_host_file(path)
