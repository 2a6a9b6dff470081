// Predict, then check: choosing an answer shows the reason, and offers to set the lab up for the question.

import { all, byId } from "./dom.js";

export function startQuestions(questions, setUp) {
  all(".question").forEach((card, index) => {
    const question = questions[index];
    const buttons = all("[data-choice]", card);
    for (const chosen of buttons) {
      chosen.onclick = () => {
        const right = chosen.textContent === question.answer;
        for (const button of buttons) button.ariaPressed = button === chosen;
        card.querySelector(".outcome").textContent = right ? "✓ Right." : `✗ The answer is: ${question.answer}.`;
        card.querySelector(".why").hidden = false;
        card.dataset.right = right;
      };
    }
    card.querySelector("[data-try]").onclick = () => {
      setUp(question);
      const section = byId(question.section ?? "bench");
      section.querySelector("button, select").focus({ preventScroll: true });
      section.scrollIntoView();
    };
  });
}
