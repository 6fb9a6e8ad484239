# Calls with the same order id are one payment. Remove this line, and the resumed run pays again.
idempotency: {key: [/order_id]}
