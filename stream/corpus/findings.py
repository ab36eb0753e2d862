from voxloom.stream.corpus.listing import EventFilter, WarningFilter

Findings = EventFilter
Warnings = WarningFilter
