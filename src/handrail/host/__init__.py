"""A runtime on the network: the HTTP API, live streams, the console and channels."""

from handrail.errors import needs_extra

with needs_extra("host", "the host"):
    from handrail.host.app import create_app, serving
    from handrail.host.caller import Caller
    from handrail.host.host import CallerAccess, Host
    from handrail.host.limits import HostLimits
    from handrail.host.tokens import Tokens

__all__ = ["Caller", "CallerAccess", "Host", "HostLimits", "Tokens", "create_app", "serving"]
