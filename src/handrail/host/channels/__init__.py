"""Ways for conversations to arrive from elsewhere. Slack is in `handrail.host.channels.slack`, behind its extra."""

from handrail.host.channels.channel import Channel, Incoming, Reply, TryLater, Undeliverable
from handrail.host.channels.webhook import Webhook

__all__ = ["Channel", "Incoming", "Reply", "TryLater", "Undeliverable", "Webhook"]
