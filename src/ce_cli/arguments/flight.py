"""The arguments of `ce sim` and `ce replay`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ce_cli.arguments.common import DomainOption, JsonOption, ModelOption

OutputDirectoryOption = Annotated[
    Path, Option(help="Output directory. An earlier run's directory is renamed.")
]


def sim(
    out: OutputDirectoryOption = Path("out/sim"),
    seconds: Annotated[float, Option(min=5, max=36_000, help="Simulated flight duration.")] = 480,
    seed: Annotated[int, Option(min=0, help="Random seed for the airport and the noise.")] = 0,
    aircraft: Annotated[int, Option(min=1, max=100, help="Number of parked aircraft.")] = 32,
    fog_at: Annotated[float, Option(min=0, help="Seconds until one camera gets fog.")] = 90,
    position_noise: Annotated[float, Option(min=0, max=100, help="Metres per axis.")] = 1,
    attitude_noise: Annotated[float, Option(min=0, max=30, help="Degrees per axis.")] = 1,
    model: ModelOption = None,
    record: Annotated[bool, Option("--record", help="Write a bag to OUT/recording.")] = False,
    domain: DomainOption = None,
    json: JsonOption = False,
) -> None:
    """Fly three quadcopters over a generated airport in Gazebo, and score their map."""
    from ce_cli.commands.sim import run_sim
    from ce_sim.gazebo.flight import FlightSettings

    noise = {"position_noise": position_noise, "attitude_noise": attitude_noise}
    flight = FlightSettings(seed=seed, aircraft=aircraft, fog_at=fog_at, **noise)
    run_sim(flight, seconds, model, out, domain, record_bag=record, as_json=json)


def replay(
    bag: Annotated[Path, Argument(help="A ROS 2 bag: a directory, or an .mcap or .db3 file.")],
    out: OutputDirectoryOption = Path("out/replay"),
    fleet: Annotated[Path | None, Option(help="Default: derived from the bag's topics.")] = None,
    model: ModelOption = None,
    lockstep: Annotated[
        bool, Option("--lockstep", help="Process every frame deterministically, at full speed.")
    ] = False,
    expect: Annotated[
        Path | None, Option(help="An earlier run's directory or map; fails if this run differs.")
    ] = None,
    rate: Annotated[float, Option(min=0.01, max=100, help="Playback speed; 1 is real time.")] = 1,
    loop: Annotated[bool, Option("--loop", help="Repeat the bag until Ctrl-C.")] = False,
    domain: DomainOption = None,
    json: JsonOption = False,
) -> None:
    """Play a bag through a fleet, in real time or in lockstep, and record the results."""
    from ce_cli.commands.replay import run_replay
    from ce_fleet.replay.runner import ReplayOptions

    run_replay(
        ReplayOptions(bag, fleet, model, out, lockstep, expect, rate, loop, domain), as_json=json
    )
