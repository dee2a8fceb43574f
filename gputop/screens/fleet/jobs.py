"""The page that ranks a fleet's jobs by their waste."""

from gputop.render.fleet.tables import job_table
from gputop.render.lines import Block
from gputop.render.view import Row
from gputop.screens.fleet.page import FleetPage


class JobsPage(FleetPage):
    """Running and ended jobs. Enter opens the selected one on one of its hosts."""

    FOOTER_KEYS = ("escape", "enter", "full_stop", "tab", "slash", "s")

    def draw_body(self, width: int, height: int) -> Block:
        return job_table(self.tick, self.fleet_view, width, height)

    def open_row(self, key: str) -> None:
        """Open the job's page on the host where its main problem is, or else on the last of its hosts.

        If that host no longer remembers the job, open that host's overview.
        """
        fleet = self.fleet_state.fleet
        account = fleet.accounts.jobs.get(key)
        if account is None:
            return
        finding = account.main_finding(self.tick.waste.jobs[key].now, current=True)
        hosts_and_ids = list(account.parts)  # a job has an id of its own on each host
        with_finding = [(host, job_id) for host, job_id in hosts_and_ids if finding and finding.host == host]
        host, job_id = (with_finding or hosts_and_ids)[-1]
        if fleet.sessions[host].job(job_id) is None:
            self.open_host(host, Row())
        else:
            self.open_host(host, Row(job=job_id), "host.job")


PAGE = JobsPage
