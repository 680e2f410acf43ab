from receptionist import Receptionist


def test_hanging_up_keeps_the_booking(hang_up):
    agent = Receptionist()
    hang_up.during_tool(agent, "book", {"day": "Monday"})
    assert agent.bookings == ["Monday"]


def test_hanging_up_on_the_greeting(hang_up):
    assert hang_up.during_hook(Receptionist, "on_enter").complete


def test_hanging_up_on_a_reply(hang_up):
    assert hang_up.during_reply(Receptionist).complete
