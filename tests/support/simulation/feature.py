"""The shape of a feature of the simulation: its moves, and the moments at which it applies its rules and checks.

To add one, write a subclass in a file of its own, and list it in `world.FEATURES`. Give it `traits`, and name in the
test what they must meet. Add a fault to `planted.py` for each check. `groups.py` is a short example.
"""


def move(weight):
    """Marks a method as something that can happen. A step of a history is one move, drawn by these weights."""

    def mark(method):
        method.weight = weight
        return method

    return mark


class Feature:
    """Its `__init__` may draw settings into `world.settings`. Each method below is optional."""

    def __init__(self, world):
        self.world, self.pick, self.tally = world, world.pick, world.tally

    @property
    def model(self):
        return self.world.model

    @property
    def scheduler(self):
        return self.world.rig.scheduler

    @property
    def now(self):
        return self.world.rig.now

    def chance(self, probability):
        return self.pick.random() < probability

    # What it adds to the moves of others

    def draw(self, task):
        """Give options to a task that a user is about to create."""

    def act(self, run):
        """Have a turn in flight do something next. True if it did."""

    def answered(self, run):
        """The turn's model has answered. True if this feature has made something of that other than a reply."""

    def traits(self, task):
        """Words for what this feature has to do with a turn that starts. They show which features have met."""
        return ()

    def attend(self):
        """In each round of a busy spell: do what an owner who is watching would."""

    def forbids_run(self, task):
        """True if running the task by hand is no plain start of its slot."""

    def forbids_resume(self, task):
        """True if resuming the task changes nothing."""

    def needs(self, task):
        """True if a task that has ended must not be pruned yet."""

    def owner_cancelled(self, task):
        """The owner cancels this task, which may have ended already."""

    def ran_by_hand(self): ...
    def stepped_back(self, by): ...
    def machine_restarted(self): ...

    # What the model has worked out

    def created(self, task): ...
    def edited(self, task): ...
    def paused(self, task): ...
    def resumed(self, task): ...
    def cancelled(self, task): ...
    def slot_ended(self, task, at, outcome): ...

    def released(self, task):
        """A follower's parents have ended as it wanted."""

    def has_begun(self, task):
        """True if a follower's current slot is under way already, so that its parents are not judged again."""

    def revision(self, task, parent):
        """What a follower is handed in place of this parent's reply, if anything."""

    def approved(self, task):
        """True if the owner has approved the current slot of a task with --ask run, as it now is."""

    def settle(self):
        """Apply to the model what follows at once from the changes so far. True if anything did."""

    # A tick, in order

    def sending(self, message):
        """The leader is sending this to a worker."""

    def heard(self, run, event):
        """The leader has committed what a turn told it."""

    def sending_errand(self, go):
        """This and `heard_errand` are like `sending` and `heard`, for a worker's errand on a provider's batch."""

    def heard_errand(self, event): ...
    def run_ended(self, run, ending): ...

    def skipped(self, task, count):
        """The store has `count` more slots of the task as not run. True if this feature is why, and has ended them."""

    def starting(self, task, flight):
        """Before the model starts the turn: take from it what the rules leave to the product."""

    def started(self, run): ...

    def held_back(self, task):
        """The task heads its session, and did not start. True if the store shows that this feature is why."""

    def explains(self, task, outcome, category):
        """True if this feature is why the task's slot failed with no turn."""

    def ticked(self, leader, started): ...

    # A history

    def moved(self):
        """After each step: take from the store what the rules leave to the product."""

    def check(self):
        """After `moved`: check the store against the model."""

    def calm(self):
        """In each round of the history's end: remove what keeps tasks from ending."""

    def has_work_left(self):
        """True if the history must go on though no task has a slot."""

    def close(self): ...
