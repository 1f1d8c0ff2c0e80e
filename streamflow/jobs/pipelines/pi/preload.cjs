// Node runs this before Pi. Where Pi has a network of its own, it passes one port of that on to streamflow's socket.
const net = require("node:net");
const { pipeline } = require("node:stream");

const { STREAMFLOW_SOCKET: socket, STREAMFLOW_PORT: port } = process.env;
// These are not for Pi's worker threads, or for the model's commands.
for (const name of ["STREAMFLOW_SOCKET", "STREAMFLOW_PORT", "NODE_COMPILE_CACHE"]) delete process.env[name];

if (socket) {
  const pass = (client) => pipeline(client, net.connect(socket), client, () => {});
  net.createServer({ noDelay: true }, pass).listen(Number(port), "127.0.0.1").unref();
}
