"""The methods, their shared loop and the gap. Nothing here knows where K lives."""
