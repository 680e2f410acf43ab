"""`langchain.LLMAdapter` runs a whole graph in one request, so asking twice would pay twice."""

import asyncio

import pytest
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from livekit.agents import Agent, llm
from livekit.plugins import faults as fakes
from livekit.plugins import langchain

from livekit_hardened import set_hedge_delay
from support import ends_within, events, settle


class Shop:
    def __init__(self, faults):
        self.faults, self.charges, self.receipts = faults, [], []

    def cashier(self, name, seconds, preamble=""):
        """A graph whose payment is taken at once, and confirmed after `seconds`."""

        async def greet(state):
            await self.faults.at(name)
            get_stream_writer()(preamble)

        async def pay(state):
            self.charges.append(name)
            await asyncio.sleep(seconds)
            self.receipts.append(name)

        async def confirm(state):
            get_stream_writer()(f"Paid at the {name}.")

        graph = StateGraph(MessagesState).add_sequence([greet, pay, confirm])
        return langchain.LLMAdapter(graph.add_edge(START, "greet").compile(), stream_mode="custom")

    async def buy(self, adapter):
        """Returns what the agent said, after time enough for any probe."""
        self.changes = events(adapter, "llm_availability_changed")
        async with fakes.offline_session(self.faults, llm=adapter) as session:
            await session.start(Agent(instructions=""))
            await ends_within(300, session.generate_reply(user_input="Pay").wait_for_playout())
            await settle(120)
        messages = [item for item in session.history.items if item.type == "message"]
        return [item.text_content for item in messages if item.role == "assistant"]


@pytest.fixture
def shop(faults):
    return Shop(faults)


@pytest.mark.parametrize("preamble", ["", "One moment. "])
@pytest.mark.parametrize(("seconds", "delay"), [(7, ""), (1.5, "1"), (90, "1")])
async def test_a_slow_payment_is_taken_once(shop, monkeypatch, seconds, delay, preamble):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", delay)
    cashiers = [shop.cashier(name, seconds, preamble) for name in ("primary", "backup")]
    assert await shop.buy(llm.FallbackAdapter(cashiers)) == [f"{preamble}Paid at the primary."]
    assert (shop.charges, shop.receipts, shop.changes) == (["primary"], ["primary"], [])


async def test_a_plain_model_does_not_cut_in_on_a_payment(shop, faults, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "1")
    adapter = llm.FallbackAdapter([shop.cashier("primary", 7), fakes.LLM(faults, name="backup")])
    assert await shop.buy(adapter) == ["Paid at the primary."]
    assert (shop.receipts, faults.visits("backup.request")) == (["primary"], 0)


async def test_a_graph_is_not_asked_because_a_plain_model_is_slow(shop, faults, monkeypatch):
    monkeypatch.setenv("LIVEKIT_HARDENED_HEDGE_DELAY", "1")
    faults.delay("primary.request", 7)
    primary = fakes.LLM(faults, ["Which card?"], name="primary")
    assert await shop.buy(llm.FallbackAdapter([primary, shop.cashier("backup", 0)])) == [
        "Which card?"
    ]
    assert shop.charges == []


async def test_the_backup_takes_the_payment_when_the_primary_fails(shop, faults):
    faults.fail("primary")
    adapter = llm.FallbackAdapter([shop.cashier(name, 7) for name in ("primary", "backup")])
    assert await shop.buy(adapter) == ["Paid at the backup."]
    assert (shop.charges, shop.receipts) == (["backup"], ["backup"])


@pytest.mark.regression
async def test_graphs_that_the_application_vouches_for_are_raced(shop, faults):
    faults.delay("primary", 60)
    adapter = llm.FallbackAdapter([shop.cashier(name, 0) for name in ("primary", "backup")])
    set_hedge_delay(adapter, 1)
    assert await shop.buy(adapter) == ["Paid at the backup."]
    assert shop.charges == ["backup"]
