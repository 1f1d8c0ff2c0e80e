"""Messages, the Model protocol, tools and the loop. Nothing here touches a network or a file."""
