"""The old place of `messages.quiet_hours_end`."""

from .messages import quiet_hours_end

end = quiet_hours_end
