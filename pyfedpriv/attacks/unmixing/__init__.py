"""Unmixing: an update explained as a mixture of updates simulated from each class of priors.

With u the change that the client sent, and m_c the mean change that the images of class c cause,

    u = sum over c of (a_c m_c) + e,        a = (M' S^-1 M)^-1 M' S^-1 u,        share_c = a_c / sum(max(a, 0))

where the columns of M are the m_c. The error e has the covariance S: how images of one class differ, plus the noise
of a declared defence. `probe.py` and `bank.py` simulate the changes, `regression.py` finds the amounts a, and
`calibration.py` says which shares could arise by chance. `unmixer.py` runs these steps.
"""
