// The conformance suite's servers listen on every interface. Preloaded, this keeps them on loopback.
const { Server } = require("node:net");

// Giving listen() a host would make it bind later, and the suite reads the port at once.
const bind = Server.prototype._listen2;
if (!bind) throw new Error("This Node.js binds its servers in another way.");

Server.prototype._listen2 = function (_address, port, _family, ...rest) {
  bind.call(this, "127.0.0.1", port, 4, ...rest);
  console.log(`bound to ${this.address().address}`);
};
