"""What happened in a run, as typed facts. Nothing here knows a kind of fault.

events                      the facts, and the events that carry them to a listener
recorder                    starts and stops the parts below, and tells the listeners
patches                     the table of all that is replaced in torch while recording
calls, backward, steps      follow each op, each backward pass and each optimizer
handover                    a quicker way to the mode for torch's functions that are written in Python
routine, reach              the short way for an op that only reads; what lies behind the roots of a pass
origins, nodes              what each node remembers (who made it, who freed it), and how it comes to know
slots, saved, deferral      what each node has saved, the writes that land on it, and when to look
snapshots, checkpoints      the values of saved tensors, where a write may move no version
cuts                        where a tensor lost its graph
lives, terms, loaders       each weight's gradients and updates; the terms of a loss; the order of the data
reducer, collectives        DDP's reducer, and what each rank waits in
averaging                   which updates used gradients that DDP never averaged
histories                   what was done to the wrapped weights, to compare between ranks
attributes                  assignments that land on a replica or on a wrapper
threads, tally              follow other threads; count what was watched
sites, names, homes         the user's lines, the user's names for things, and the model that holds a tensor
effects, memory, weak       what torch's functions do; a tensor's memory; maps that keep nothing alive
detours, attention          keep the recorder out of warnings and tracebacks, and off a fast path
"""
