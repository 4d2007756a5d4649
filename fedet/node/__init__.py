"""A whole device in one long-lived process, which joins a SuperLink in place of a SuperNode."""
