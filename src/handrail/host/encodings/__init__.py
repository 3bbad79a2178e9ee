"""The one event stream, in the forms that existing chat front ends read."""
