"""Each test runs in a separate network namespace, in which every domain is initially unused."""

import sys

from ros_harness import run_in_network_namespace

IMPORTS = """
import os, socket, subprocess, sys
from contextlib import ExitStack
from ce_ros.isolation import isolate_domain
"""


def run_script(script, status=0, **environment):
    command = sys.executable, "-c", IMPORTS + script
    return run_in_network_namespace(*command, environment=environment, expected_status=status)


def test_reserved_bound_and_inherited_domains_are_skipped():
    script = """
fleet_socket = socket.socket(type=socket.SOCK_DGRAM)
fleet_socket.bind(("127.0.0.1", 7400 + 250 * 216 + 74))
with isolate_domain() as domain:
    print(domain, os.environ["ROS_DOMAIN_ID"])
with isolate_domain() as domain:
    print(domain)
print(os.environ["ROS_DOMAIN_ID"])
"""
    assert run_script(script, ROS_DOMAIN_ID="215").stdout.split() == ["217", "217", "217", "215"]


def test_reservation_excludes_other_processes_until_its_owner_is_killed():
    script = """
code = '''
from ce_ros.isolation import isolate_domain
with isolate_domain() as domain:
    print(domain, flush=True)
    input()
'''
owner = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True)
with isolate_domain(int(owner.stdout.readline())) as requested, isolate_domain() as reserved:
    print(requested, reserved)
with isolate_domain() as domain:
    print(domain)
owner.kill()
owner.wait()
with isolate_domain() as domain:
    print(domain)
"""
    assert run_script(script).stdout.split() == ["215", "216", "216", "215"]


def test_exhausted_domains_are_an_error():
    script = """
with ExitStack() as stack:
    for _ in range(18):
        print(stack.enter_context(isolate_domain()))
"""
    result = run_script(script, status=1)
    assert result.stdout.split() == [str(domain) for domain in range(215, 232)]
    assert "InputError: DDS domains 215 to 231 are all in use" in result.stderr
