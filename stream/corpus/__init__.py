"""Scoring many files: in this process, on every core, or on a cluster.

    job -> run -> tasks -> pool -> [ reading -> scorer -> journal ] -> run -> entries, in order

Whoever does the work appends records to the job's folder, and the run reads them back in the
order of the inputs. To resume is to find some records there already.
"""
