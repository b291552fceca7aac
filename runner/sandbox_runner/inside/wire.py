"""The type of init's messages. Their framing is the link's."""

from sandbox_gateway.link.wire import Message as Message
