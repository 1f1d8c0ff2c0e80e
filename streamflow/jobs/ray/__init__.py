"""The generate stage on Ray's actors. Ray itself is imported only when that stage runs."""

from streamflow.jobs.ray.stage import generate_on_ray

__all__ = ["generate_on_ray"]
